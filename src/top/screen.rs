//! The live screen, and its keys.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Context;
use jiff::Timestamp;
use outgate_api::approval::Answer;
use outgate_audit::query::live::{DENIALS, DESTINATIONS, SANDBOXES};
use outgate_common::text::size;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, RenderDirection, Row, Sparkline, Table};
use ratatui::{DefaultTerminal, Frame};
use tokio::signal::unix::{SignalKind, signal};

use super::answering::Answering;
use super::{QUESTIONS, Watch, question_cells};

/// Whether there are keys to read and a cursor to move.
pub(super) fn is_possible() -> bool {
    io::stdin().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// Gives the terminal back as it was, also when told to end.
pub(super) async fn run(watch: &mut Watch<'_>) -> anyhow::Result<ExitCode> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminal = ratatui::try_init().context("cannot take over the terminal")?;
    let outcome = tokio::select! {
        outcome = Screen::default().show(&mut terminal, watch) => outcome,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    ratatui::restore();
    outcome.map(|()| ExitCode::SUCCESS)
}

#[derive(Default)]
struct Screen {
    /// The table that the arrows scroll.
    focus: usize,
    /// The first row that each shows. Of the questions, it is the one that a key answers.
    scrolled: [usize; 4],
    answering: Option<Answering>,
    /// What came of the last answer.
    outcome: String,
    paused: Option<Timestamp>,
    behind: bool,
}

impl Screen {
    async fn show(
        mut self,
        terminal: &mut DefaultTerminal,
        watch: &mut Watch<'_>,
    ) -> anyhow::Result<()> {
        let mut due = Instant::now();
        loop {
            let mut changed = false;
            while event::poll(Duration::ZERO)? {
                changed = true;
                let Some(key) = event::read()?.as_key_press_event() else { continue };
                if key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL {
                    return Ok(());
                }
                if let Some(answering) = &mut self.answering {
                    if let Some(outcome) = answering.press(key.code, &watch.registry()).await {
                        (self.answering, self.outcome, due) = (None, outcome, Instant::now());
                    }
                    continue;
                }
                let chosen = watch.questions.get(self.scrolled[QUESTION_TABLE]).cloned();
                let tables = QUESTION_TABLE + usize::from(chosen.is_some());
                let scrolled = &mut self.scrolled[self.focus];
                match key.code {
                    KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                    KeyCode::Char('a') => {
                        self.answering = chosen.map(|it| Answering::new(it, Answer::Approve(None)))
                    }
                    KeyCode::Char('r') => {
                        self.answering = chosen.map(|it| Answering::new(it, Answer::Reject))
                    }
                    KeyCode::Char(' ') => self.paused = self.paused.xor(Some(Timestamp::now())),
                    KeyCode::Tab => self.focus = (self.focus + 1) % tables,
                    KeyCode::Down | KeyCode::Char('j') => *scrolled += 1,
                    KeyCode::Up | KeyCode::Char('k') => *scrolled = scrolled.saturating_sub(1),
                    _ => {}
                }
            }
            if self.paused.is_none() && (self.behind || Instant::now() >= due) {
                (due, changed) = (Instant::now() + REFRESH, true);
                self.behind = watch.read()?.is_some();
                if !self.behind {
                    watch.ask_gateways().await;
                }
                if let Some(answering) = &self.answering {
                    answering.prolong_hold(&watch.registry()).await;
                }
            }
            if changed {
                terminal.draw(|frame| self.draw(frame, watch))?;
            }
            tokio::time::sleep(KEY_PAUSE).await;
        }
    }

    fn draw(&mut self, frame: &mut Frame<'_>, watch: &Watch<'_>) {
        let now = self.paused.unwrap_or_else(Timestamp::now);
        let view = watch.view(now);
        let [headline, graphs, tables, keys] =
            Layout::vertical([1.into(), 4.into(), Constraint::Fill(1), 1.into()])
                .areas(frame.area());
        frame.render_widget(view.headline().bold(), headline);

        let rates = view.rates();
        let history = Vec::from_iter(watch.board.history(now));
        let areas: [Rect; 4] =
            Layout::horizontal([Constraint::Fill(1); 4]).spacing(2).areas(graphs);
        let graphs = [
            (format!("allowed {:.1}/s", rates.allowed), Color::Green),
            (format!("denied {:.1}/s", rates.denied), Color::Red),
            (format!("would deny {:.1}/s", rates.would_deny), Color::Yellow),
            (format!("out {}/s", size(rates.bytes_out)), Color::Blue),
        ];
        for (series, ((title, colour), area)) in graphs.into_iter().zip(areas).enumerate() {
            let seconds = history.iter().take(area.width.into());
            let values = Vec::from_iter(seconds.map(|second| MAX_BAR.min(second[series])));
            let graph = Sparkline::default().data(values).direction(RenderDirection::RightToLeft);
            frame.render_widget(graph.block(Block::new().title(title)).fg(colour), area);
        }

        // Sandboxes take no more room than they need.
        let needed = u16::try_from(view.sandboxes.len() + 2).unwrap_or(u16::MAX);
        let asking = u16::try_from(watch.questions.len()).unwrap_or(u16::MAX);
        let asking = if asking == 0 { 0 } else { asking.min(tables.height / 4).max(1) + 2 };
        let heights = [
            needed.min(tables.height / 3).into(),
            Constraint::Fill(1),
            Constraint::Fill(1),
            asking.into(),
        ];
        let areas: [Rect; 4] = Layout::vertical(heights).areas(tables);
        self.table(frame, (0, areas[0]), SANDBOXES, &view.sandboxes, |it| it.cells(now));
        self.table(frame, (1, areas[1]), DESTINATIONS, &view.destinations, |it| it.cells(now));
        self.table(frame, (2, areas[2]), DENIALS, &view.denials, |it| it.cells(now));
        self.table(frame, (QUESTION_TABLE, areas[3]), QUESTIONS, &watch.questions, |it| {
            question_cells(it, now)
        });
        if let Some(answering) = &mut self.answering {
            answering.draw(frame, tables);
        }

        let state = match self.paused {
            Some(_) => "PAUSED",
            None if self.behind => "reading the journal",
            None => &self.outcome,
        };
        let help = "q quit  tab next table  up/down scroll  space pause  ".dim();
        let answer = if watch.questions.is_empty() { "" } else { "a approve  r reject  " };
        frame.render_widget(Line::from(vec![help, answer.yellow(), state.yellow().bold()]), keys);
    }

    fn table<T, const N: usize>(
        &mut self,
        frame: &mut Frame<'_>,
        (index, area): (usize, Rect),
        headings: [&str; N],
        items: &[T],
        cells: impl Fn(&T) -> [String; N],
    ) {
        let room = usize::from(area.height.saturating_sub(2));
        let last_first = items.len().saturating_sub(room);
        let has_choice = index == QUESTION_TABLE;
        let most = if has_choice { items.len().saturating_sub(1) } else { last_first };
        self.scrolled[index] = self.scrolled[index].min(most);
        let first = self.scrolled[index].min(last_first);
        let chosen = has_choice.then_some(self.scrolled[index] - first + 1);
        let mut lines = vec![headings.map(|heading| heading.trim_start_matches('>').to_owned())];
        lines.extend(items.iter().skip(first).take(room).map(cells));

        let widths = fit(&lines, area.width.into());
        let place = format!(" {}-{} of {} ", first + 1, first + lines.len() - 1, items.len());
        let mut rows = lines.iter().enumerate().map(|(number, line)| {
            Row::new(line.iter().zip(widths).zip(headings).map(|((text, width), heading)| {
                let style = if number == 0 { Style::new() } else { style(heading, text, line) };
                let style = if chosen == Some(number) { style.yellow().reversed() } else { style };
                let cell = Line::styled(cut(heading, text, width), style);
                if heading.starts_with('>') { cell.right_aligned() } else { cell }
            }))
        });
        let heading =
            if index == self.focus { Style::new().reversed() } else { Style::new().bold() };
        let heading = rows.next().unwrap_or_default().style(heading);
        let place = Line::from(if items.len() > room { place } else { String::new() });
        let block = Block::new().borders(Borders::TOP).border_style(Style::new().dim());
        let widths = widths.map(|width| u16::try_from(width).unwrap_or(u16::MAX));
        let table = Table::new(rows, widths).header(heading).column_spacing(SPACING.into());
        frame.render_widget(table.block(block.title(place.right_aligned())), area);
    }
}

/// The widest columns give way on a narrow terminal; on a wide one the first takes what is over.
fn fit<const N: usize>(lines: &[[String; N]], width: usize) -> [usize; N] {
    let mut widths: [usize; N] =
        std::array::from_fn(|n| lines.iter().map(|line| line[n].len()).max().unwrap_or(0));
    let room = width.saturating_sub(usize::from(SPACING) * (N - 1));
    // A list of sandboxes says less than the name and the rule beside it.
    if let Some(list) = lines[0].iter().rposition(|heading| heading == "SANDBOX").filter(|&n| n > 0)
    {
        let excess = widths.iter().sum::<usize>().saturating_sub(room);
        widths[list] = widths[list].saturating_sub(excess).max(MIN_LIST_WIDTH.min(widths[list]));
    }
    for _ in room..widths.iter().sum() {
        widths.iter_mut().max().into_iter().for_each(|widest| *widest -= 1);
    }
    widths[0] += room - widths.iter().sum::<usize>();
    widths
}

/// A name keeps its end, which tells whose it is.
fn cut(heading: &str, ascii: &str, width: usize) -> String {
    let kept = width.saturating_sub(1);
    match heading {
        _ if ascii.len() <= width => ascii.into(),
        "DESTINATION" | "DENIAL" | "ALLOW WITH" | "ASKS FOR" => {
            format!("…{}", &ascii[ascii.len() - kept..])
        }
        _ => format!("{}…", &ascii[..kept]),
    }
}

fn style(heading: &str, text: &str, row: &[String]) -> Style {
    let is_audit = || row.iter().any(|cell| cell.ends_with(" (audit)"));
    match (heading, text) {
        (_, "-") | ("STATE", "ended") | (">LAST", _) => Style::new().dim(),
        (">AUDIT", _) => Style::new().yellow(),
        ("DENIAL", _) if is_audit() => Style::new().yellow(),
        ("STATE", "quarantined") | (">DENY/S" | ">DENIED" | "DENIAL", _) => Style::new().red(),
        ("ALLOW WITH", _) => Style::new().green(),
        _ => Style::new(),
    }
}

const QUESTION_TABLE: usize = 3;
const REFRESH: Duration = Duration::from_secs(1);
const KEY_PAUSE: Duration = Duration::from_millis(30);
const SPACING: u8 = 2;
const MIN_LIST_WIDTH: usize = 9;

/// The graph multiplies values by its height, which must not overflow.
const MAX_BAR: u64 = 1 << 48;
