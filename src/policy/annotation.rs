//! Workflow commands, which GitHub Actions shows beside the lines of a pull request.

use outgate_policy::Problem;

/// An annotation of one place. `level` is `error` or `warning`.
pub(super) fn at(level: &str, title: &str, problem: &Problem) -> String {
    let Problem { file, line, column, message, help, .. } = problem;
    let text = help.as_ref().map_or_else(|| message.clone(), |help| format!("{message}\n{help}"));
    let (file, title, text) = (property(file), property(title), data(&text));
    format!("::{level} file={file},line={line},col={column},title={title}::{text}")
}

/// An annotation of a whole file.
pub(super) fn of_file(level: &str, file: &str, message: &str) -> String {
    format!("::{level} file={}::{}", property(file), data(message))
}

/// A line break would let the rest of a message start a command of its own.
fn data(text: &str) -> String {
    let text = text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A");
    text.replace(char::is_control, "\u{fffd}")
}

fn property(text: &str) -> String {
    data(text).replace(':', "%3A").replace(',', "%2C")
}
