//! Results go to standard output and progress to standard error, with nothing in them that a terminal would act on.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::pin::pin;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use cairn_model::Invalid;
use cairn_model::text::{printable, printable_json};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::{Value, json};

use crate::exit::Exit;

/// Whether standard output holds a file, to which the result must not be added.
static PRINTED_FILE: AtomicBool = AtomicBool::new(false);
/// Whether the result is out, since a second document would break its readers.
static PRINTED_RESULT: AtomicBool = AtomicBool::new(false);

const NEWS_INTERVAL: Duration = Duration::from_secs(5);
/// A longer cell is shown whole, but does not widen its column.
const MAX_WIDTH: usize = 200;

pub struct Output {
    json: bool,
    started: Instant,
    /// Draws nothing unless standard error is a terminal and `NO_COLOR` is unset.
    spinner: ProgressBar,
}

impl Output {
    pub fn new(json: bool) -> Self {
        // A spinner has no colour, but whoever turns colours off wants no other escape codes either.
        let plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let spinner = if plain { ProgressBar::hidden() } else { ProgressBar::new_spinner() };
        if let Ok(style) = ProgressStyle::with_template("{spinner} {elapsed}") {
            spinner.set_style(style);
        }
        Self { json, started: Instant::now(), spinner }
    }

    /// Says that a step of a long command begins.
    pub fn step(&self, message: impl Display) {
        let seconds = self.started.elapsed().as_secs();
        let line = format!("[{:2}:{:02}] {message}", seconds / 60, seconds % 60);
        self.spinner.suspend(|| say(&line));
        self.spinner.reset_elapsed();
        self.spinner.enable_steady_tick(Duration::from_millis(120));
    }

    /// For a loop: says a step unless it is the `last` that the loop said.
    pub fn step_if_new(&self, last: &mut String, message: String) {
        if *last != message {
            self.step(&message);
            *last = message;
        }
    }

    /// Awaits `work`, and says every few seconds how far it has got, so that slow can be told from stuck.
    pub async fn with_news<T>(&self, news: impl Fn() -> String, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            match tokio::time::timeout(NEWS_INTERVAL, &mut work).await {
                Ok(outcome) => return outcome,
                Err(_) => self.step(news()),
            }
        }
    }

    /// Says something that is neither a step nor the result.
    pub fn note(&self, message: impl Display) {
        self.spinner.finish_and_clear();
        say(&message.to_string());
    }

    /// Prints the command's result: `value` with `--json`, and otherwise `text`.
    pub fn result(&self, value: &impl Serialize, text: impl Display) -> Result<()> {
        self.spinner.finish_and_clear();
        PRINTED_RESULT.store(true, Ordering::Relaxed);
        let shown = if self.json {
            printable_json(&serde_json::to_string_pretty(value)?)
        } else {
            printable(&text.to_string())
        };
        if PRINTED_FILE.load(Ordering::Relaxed) {
            say(shown.trim_end());
            return Ok(());
        }
        print(&shown).map(drop)
    }

    /// Prints the result of a command that may have failed all the same, and passes `outcome` on.
    pub fn conclude(&self, mut value: Value, text: impl Display, outcome: Result<()>) -> Result<()> {
        if let Some(refusal) = outcome.as_ref().err().and_then(refusal_object) {
            value["error"] = refusal;
        }
        self.result(&value, text).and(outcome)
    }

    /// Says why the command failed. With `--json`, a refusal is also the result, unless there has been one.
    pub fn fail(&self, error: &anyhow::Error) -> ExitCode {
        self.note(format_args!("error: {error:#}"));
        if let Some(refusal) = refusal_object(error).filter(|_| self.json && !PRINTED_RESULT.load(Ordering::Relaxed)) {
            // The cause is out, and matters more than a failure to repeat it.
            let _ = self.result(&json!({ "error": refusal }), "");
        }
        ExitCode::from(match Exit::of(error) {
            Exit::Failed => 1,
            Exit::BadInput => 2,
            Exit::Refused(_) => 3,
            Exit::Unreachable => 4,
            Exit::Child(status) => status,
        })
    }

    /// Prints one of a stream of results, with `--json` on a line of its own. Says whether anyone still reads.
    pub fn item(&self, value: &impl Serialize, text: impl Display) -> Result<bool> {
        print(&if self.json { printable_json(&serde_json::to_string(value)?) } else { printable(&text.to_string()) })
    }
}

/// Writes a file's content to standard output, byte for byte. The command's result then goes to standard error.
pub fn print_file(content: &[u8]) -> Result<()> {
    let mut stdout = io::stdout();
    let is_text = || str::from_utf8(content).is_ok_and(|text| printable(text) == text);
    let garbled = "this file is not text, and standard output is a terminal; send it to a file or a pipe";
    ensure!(!stdout.is_terminal() || is_text(), Invalid(garbled.into()));
    PRINTED_FILE.store(true, Ordering::Relaxed);
    stdout.write_all(content).and_then(|()| stdout.flush()).context("cannot write to standard output")
}

/// An empty field of a message, as the null that JSON and tables show for it.
pub fn known(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

pub fn table(rows: &[Value], columns: &[&str]) -> String {
    let cell = |value: &Value| match value {
        Value::Null => "-".to_owned(),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.to_owned(),
        // A reason quotes what an unauthenticated peer sent, and must not pass for rows of its own.
        Value::String(text) => text.replace(['\n', '\t'], " "),
        other => other.to_string(),
    };
    let header = columns.iter().map(|column| column.to_uppercase().replace('_', "-")).collect();
    let body = rows.iter().map(|row| columns.iter().map(|column| cell(&row[column])).collect());
    let lines: Vec<Vec<String>> = std::iter::once(header).chain(body).collect();
    let widths: Vec<_> =
        (0..columns.len()).map(|i| lines.iter().map(|line| line[i].len()).max().unwrap_or(0).min(MAX_WIDTH)).collect();
    let padded =
        |line: &Vec<String>| line.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
    lines.iter().map(padded).map(|line: String| format!("{}\n", line.trim_end())).collect()
}

fn refusal_object(error: &anyhow::Error) -> Option<Value> {
    let Exit::Refused(code) = Exit::of(error) else { return None };
    Some(json!({ "code": code, "message": format!("{error:#}") }))
}

fn print(shown: &str) -> Result<bool> {
    match writeln!(io::stdout(), "{}", shown.trim_end()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(anyhow!("cannot write the result: {error}; send standard output somewhere else"))
        }
        written => Ok(written.is_ok()),
    }
}

fn say(line: &str) {
    // With standard error gone there is nobody to tell.
    let _ = writeln!(io::stderr(), "{}", printable(line));
}
