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
use ratatui::widgets::{Block, Clear, Paragraph};

use tokio::time::timeout;

use super::ASK_FOR;
use crate::{control, questions};

/// It keeps the question that it was opened for, whatever becomes of the list behind it.
pub(super) struct Answering {
    question: Question,
    answer: Answer,
    reason: String,
    /// All of the question was on the screen when it was last drawn.
    is_shown: bool,
}

impl Answering {
    pub(super) fn new(question: Question, answer: Answer) -> Self {
        Self { question, answer, reason: String::new(), is_shown: false }
    }

    /// Takes a key. Once the box is to close, returns what came of it.
    pub(super) async fn press(&mut self, key: KeyCode, registry: &Registry) -> Option<String> {
        match key {
            KeyCode::Esc => return Some(String::new()),
            KeyCode::Enter if !self.is_shown && self.answer != Answer::Reject => {}
            KeyCode::Enter => return Some(self.send(registry).await),
            KeyCode::Backspace => drop(self.reason.pop()),
            KeyCode::Char(character) => self.reason.push(character),
            _ => {}
        }
        None
    }

    /// Keeps its connections waiting while the box is open.
    pub(super) async fn prolong_hold(&self, registry: &Registry) {
        let Question { id, sandbox, .. } = &self.question;
        // Whoever may not answer is told when they try.
        let _ = timeout(ASK_FOR, registry.gateway_of(sandbox).prolong_hold(id)).await;
    }

    async fn send(&self, registry: &Registry) -> String {
        let claim = Claim::of_this_process(Some(self.reason.clone()).filter(|it| !it.is_empty()));
        match control::answer(registry, &self.question.id, self.answer, claim).await {
            Ok(question) => questions::outcome(&question),
            Err(error) => escaped(&error.to_string()),
        }
    }

    pub(super) fn draw(&mut self, frame: &mut Frame<'_>, area: Rect) {
        let verb = if self.answer == Answer::Reject { "reject" } else { "approve" };
        let about = questions::describe(&self.question, Timestamp::now());
        let width = usize::from(area.width.saturating_sub(2).max(1));
        let pieces = about.lines().flat_map(|ascii| ascii.as_bytes().chunks(width));
        let mut lines = Vec::from_iter(pieces.map(String::from_utf8_lossy));
        lines.push(format!("Your reason: {}_", self.reason).into());
        self.is_shown = lines.len() + 2 <= area.height.into();
        let keys = match self.is_shown {
            true => format!(" enter {verb}  esc go back "),
            false => " it does not fit; read it with `outgate approvals`  esc go back ".into(),
        };
        let block = Block::bordered().title(format!(" {verb}? ").bold()).title_bottom(keys);
        frame.render_widget(Clear, area);
        frame.render_widget(Paragraph::new(lines.join("\n")).block(block), area);
    }
}
