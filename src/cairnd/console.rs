//! The machine's console. The host reads it, so logs do not go there.

use std::io::Write;

use cairn_model::text::printable;
use cairn_os::program::IT_SAID;
use sd_notify::NotifyState;

use crate::systemd;

const MAX_CHARS: usize = 600;

pub struct Stdout;

impl cairn_trust::Console for Stdout {
    fn show_state(&self, line: &str) {
        systemd::notify(NotifyState::Status(line));
        say(line);
    }

    fn say(&self, line: &str) {
        say(line);
    }
}

/// Says on the console and in the log what is wrong, though the node carries on.
pub fn warn(message: &str) {
    tracing::warn!("{message}");
    say(&format!("warning: {message}"));
}

pub fn say(message: &str) {
    let message = match message.split_once(IT_SAID) {
        Some((cause, _)) => format!("{cause}; `cairn logs` shows what it said"),
        None => message.to_owned(),
    };
    let line: String = printable(&message).replace('\n', " ").chars().take(MAX_CHARS).collect();
    // A node without a console carries on.
    let _ = writeln!(std::io::stdout(), "cairn: {line}");
}
