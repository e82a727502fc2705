//! What commands print. Results go to stdout, and progress to stderr.
//!
//! Text from a user, a model or a tool is escaped with [`escape_hidden`], and never starts a line of a [`DetailView`].

pub mod approval;
pub mod batch;
mod layout;
pub mod task;

pub use layout::{DetailView, Table, truncate_to_terminal, wrap_streamed_text, wrap_with_indent};

use crate::error::{CliError, ExitReason, Result};
use console::{Style, style};
use jiff::Timestamp;
use serde::Serialize;
use std::fmt::Display;
use std::io::{self, Write};
use turno_types::api::{Outcome, State};
use turno_types::json::Json;
use turno_types::text::{escape_hidden, escape_hidden_by_line};

/// The same text may go to either stream, so it is coloured only if both can show that.
pub fn configure_colors() {
    console::set_colors_enabled(console::colors_enabled() && console::colors_enabled_stderr());
}

pub fn print_line(line: impl Display) -> Result {
    print_bytes(format!("{line}\n").as_bytes())
}

/// A closed pipe, as with `head`, ends the command successfully and without a message.
pub fn print_bytes(bytes: &[u8]) -> Result {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => CliError::without_message(ExitReason::Success),
        _ => CliError::failed(format!("cannot write to standard output: {error}")),
    })
}

/// Returns compact JSON, with hidden characters escaped.
pub fn format_json(value: &impl Serialize) -> String {
    escape_hidden(Json::from_value(value).to_compact().as_str()).into_owned()
}

pub fn eprint_line(line: impl Display) {
    eprint_text(format_args!("{line}\n"));
}

/// Ignores write errors, so that a closed stderr does not end the command.
pub fn eprint_text(text: impl Display) {
    let _ = io::stderr().write_all(text.to_string().as_bytes());
}

pub fn print_error(error: &CliError) {
    let label = match error.exit_reason {
        _ if error.message.is_empty() => return,
        ExitReason::Waiting => style("waiting:").yellow(),
        _ => style("error:").red(),
    };
    let message = error.message.strip_prefix("error: ").unwrap_or(&error.message);
    eprint_line(format_args!("{} {}", label.bold(), escape_multiline(message)));
}

/// Escapes hidden characters, and keeps line breaks.
pub fn escape_multiline(text: &str) -> String {
    join_items(escape_hidden_by_line(text), "\n")
}

pub fn format_dim(text: impl Display) -> String {
    style(text).dim().to_string()
}

pub fn format_bold(text: impl Display) -> String {
    style(text).bold().to_string()
}

pub fn get_state_style(state: State) -> Style {
    match state {
        State::Completed => Style::new().green(),
        State::Failed => Style::new().red(),
        State::Waiting => Style::new().yellow(),
        State::Running => Style::new().cyan(),
        State::Queued | State::Cancelled => Style::new(),
    }
}

pub fn get_outcome_style(outcome: Outcome) -> Style {
    get_state_style(match outcome {
        Outcome::Ok => State::Completed,
        Outcome::Pending | Outcome::InDoubt => State::Waiting,
        Outcome::Skipped | Outcome::Cancelled => State::Cancelled,
        Outcome::Error | Outcome::Invalid | Outcome::Denied | Outcome::Rejected | Outcome::Expired => State::Failed,
    })
}

/// "1 task", "3,080 tasks".
pub fn format_count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", indicatif::HumanCount(number), if number == 1 { "" } else { "s" })
}

/// "5 minutes ago", "in 3 days".
pub fn format_relative_time(time: Timestamp) -> String {
    let offset = Timestamp::now().duration_until(time);
    let duration = indicatif::HumanDuration(offset.unsigned_abs());
    match offset.as_secs() {
        0 => "just now".into(),
        1.. => format!("in {duration}"),
        _ => format!("{duration} ago"),
    }
}

pub fn format_absolute_time(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// Whether stdout and stderr are the same file or terminal.
pub fn is_stdout_same_as_stderr() -> bool {
    let get_file_id = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
    rustix::fs::fstat(io::stdout()).map(get_file_id) == rustix::fs::fstat(io::stderr()).map(get_file_id)
}

pub fn join_items(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}
