//! The box in which a question is answered from the live screen.

use jiff::Timestamp;
use outgate_api::actor::Claim;
use outgate_api::approval::{Answer, Question};
use outgate_common::text::escaped;
use outgate_runner::Registry;
use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::widgets::{Block, Clear, Paragraph, Wrap};

use crate::{control, questions};

/// It keeps the question that it was opened for, whatever becomes of the list behind it.
pub(super) struct Answering {
    question: Question,
    answer: Answer,
    reason: String,
}

impl Answering {
    pub(super) fn new(question: Question, answer: Answer) -> Self {
        Self { question, answer, reason: String::new() }
    }

    /// Takes a key. Once the box is to close, returns what came of it.
    pub(super) async fn press(&mut self, key: KeyCode, registry: &Registry) -> Option<String> {
        match key {
            KeyCode::Esc => return Some(String::new()),
            KeyCode::Enter => return Some(self.send(registry).await),
            KeyCode::Backspace => drop(self.reason.pop()),
            KeyCode::Char(character) => self.reason.push(character),
            _ => {}
        }
        None
    }

    async fn send(&self, registry: &Registry) -> String {
        let claim = Claim::of_this_process(Some(self.reason.clone()).filter(|it| !it.is_empty()));
        match control::answer(registry, &self.question.id, self.answer, claim).await {
            Ok(question) => questions::outcome(&question),
            Err(error) => escaped(&error.to_string()),
        }
    }

    pub(super) fn draw(&self, frame: &mut Frame<'_>, area: Rect) {
        let verb = if self.answer == Answer::Reject { "reject" } else { "approve" };
        let about = questions::describe(&self.question, Timestamp::now());
        let text = Paragraph::new(format!("{about}\nYour reason: {}_", self.reason));
        let keys = format!(" enter {verb}  esc go back ");
        let block = Block::bordered().title(format!(" {verb}? ").bold()).title_bottom(keys);
        frame.render_widget(Clear, area);
        frame.render_widget(text.wrap(Wrap { trim: false }).block(block), area);
    }
}
