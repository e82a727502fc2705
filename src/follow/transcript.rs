//! Prints each of a task's turns and calls once, from snapshots and from live text that may have gaps.

use crate::view;
use turno_types::api::{Call, LiveText, Outcome, Task};

pub struct Transcript {
    printed_turn_count: usize,
    /// The text received of the current turn.
    streamed_text: String,
    /// The length of the prefix of `streamed_text` that is printed.
    printed_length: usize,
    /// By call index.
    printed_outcomes: Vec<Outcome>,
    /// The cursor column in the current line of model text.
    column: usize,
}

impl Transcript {
    /// Treats the turns before `turn` as already printed.
    pub fn from_turn(task: &Task, turn: usize) -> Self {
        let printed_outcomes = task.calls.iter().take_while(|call| call.turn < turn).map(|call| call.outcome).collect();
        Self { printed_turn_count: turn, streamed_text: String::new(), printed_length: 0, printed_outcomes, column: 0 }
    }

    pub fn print_live_text(&mut self, live: &LiveText) {
        if live.turn == self.printed_turn_count && live.offset == self.streamed_text.len() {
            self.streamed_text += &live.text;
            self.flush_streamed_text();
        }
    }

    pub fn print_new_turns(&mut self, task: &Task) {
        for (index, turn) in task.turns.iter().enumerate().skip(self.printed_turn_count) {
            self.print_calls(task.calls.iter().take_while(|call| call.turn < index));
            self.streamed_text.truncate(std::mem::take(&mut self.printed_length));
            match turn.text.strip_prefix(&std::mem::take(&mut self.streamed_text)) {
                Some(rest) => self.print_model_text(rest),
                // The streamed text belonged to an interrupted attempt.
                None => {
                    self.end_line();
                    self.print_model_text(&turn.text);
                }
            }
            self.end_line();
            self.printed_turn_count = index + 1;
        }
        self.print_calls(task.calls.iter());
        self.flush_streamed_text();
    }

    /// Live text can arrive before the snapshot with the previous turn's results, which must be printed first.
    fn flush_streamed_text(&mut self) {
        if !self.printed_outcomes.contains(&Outcome::Pending) {
            let text = self.streamed_text[self.printed_length..].to_owned();
            self.printed_length = self.streamed_text.len();
            self.print_model_text(&text);
        }
    }

    /// Prints a line from the CLI itself.
    pub fn print_notice(&mut self, text: &str) {
        self.end_line();
        view::eprint_line(view::format_dim(view::wrap_with_indent("  ", "  ", text)));
    }

    pub fn end_line(&mut self) {
        if std::mem::take(&mut self.column) > 0 {
            view::eprint_line("");
        }
    }

    fn print_calls<'a>(&mut self, calls: impl Iterator<Item = &'a Call>) {
        for (index, call) in calls.enumerate() {
            if index == self.printed_outcomes.len() {
                self.end_line();
                view::eprint_line(view::task::format_call_input(call));
                self.printed_outcomes.push(Outcome::Pending);
            }
            if call.outcome != Outcome::Pending && call.outcome != self.printed_outcomes[index] {
                self.end_line();
                view::eprint_line(view::task::format_call_result(call));
                self.printed_outcomes[index] = call.outcome;
            }
        }
    }

    /// Prefixes each line with a bar, so that model text cannot imitate an approval prompt.
    fn print_model_text(&mut self, text: &str) {
        view::eprint_text(view::wrap_streamed_text(&mut self.column, text));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_text_is_buffered_until_earlier_results_are_printed() {
        let mut transcript = Transcript {
            printed_turn_count: 1,
            streamed_text: String::new(),
            printed_length: 0,
            printed_outcomes: vec![Outcome::Pending],
            column: 0,
        };
        transcript.print_live_text(&LiveText { turn: 1, offset: 0, text: "It is sa".into() });
        assert_eq!(transcript.printed_length, 0);

        transcript.printed_outcomes[0] = Outcome::Ok;
        transcript.print_live_text(&LiveText { turn: 1, offset: 8, text: "ved.".into() });
        assert_eq!(transcript.printed_length, "It is saved.".len());
    }
}
