//! Every `cairn` and `make` line of a shell block is one that exists.

use std::fs;

use cairn::Cli;
use clap::Parser;

use super::assert_none;
use super::page::{self, Page, root};

#[test]
fn every_cairn_line_parses() {
    let (mut count, mut faults) = (0, Vec::new());
    for page in page::all() {
        for words in calls(&page, "cairn") {
            count += 1;
            // Help and the version come as errors too, but for standard output.
            if let Some(error) = Cli::try_parse_from(&words).err().filter(clap::Error::use_stderr) {
                faults.push(format!("{}: {}: {error}", page.name, words.join(" ")));
            }
        }
    }
    assert!(count > 50, "only {count} lines were found");
    assert_none(&faults);
}

#[test]
fn every_make_target_exists() {
    let makefile = fs::read_to_string(root().join("Makefile")).unwrap();
    let exists = |target: &str| makefile.lines().any(|line| line.starts_with(&format!("{target}:")));
    let (mut count, mut faults) = (0, Vec::new());
    for page in page::all() {
        let inline = page.spans.iter().filter(|span| span.starts_with("make ")).filter_map(|span| shlex::split(span));
        // With -C it is another project's Makefile.
        let ours = calls(&page, "make").into_iter().chain(inline).filter(|words| words.iter().all(|word| word != "-C"));
        for target in ours.flat_map(|words| words.into_iter().skip(1)) {
            count += 1;
            if !target.contains('=') && !target.starts_with('-') && !exists(&target) {
                faults.push(format!("{}: there is no `make {target}`", page.name));
            }
        }
    }
    assert!(count > 10, "only {count} targets were found");
    assert_none(&faults);
}

/// The words of each call of `program` in the page's shell blocks.
fn calls(page: &Page, program: &str) -> Vec<Vec<String>> {
    let mut calls = Vec::new();
    for block in page.blocks_in(&["sh", "bash", "shell", "console"]) {
        for line in block.text.replace("\\\n", " ").lines().filter(|line| line.contains(program)) {
            let words = shlex::split(line).unwrap_or_else(|| panic!("{}: a quote is open in {line}", page.name));
            for command in words.split(|word| ["|", "||", "&&", ";"].contains(&word.as_str())) {
                let is_prefix = |word: &&String| word.contains('=') || ["$", "sudo", "time"].contains(&word.as_str());
                let is_argument = |word: &&String| !word.starts_with(['>', '<']) && !word.starts_with("2>");
                let call: Vec<String> = command.iter().skip_while(is_prefix).take_while(is_argument).cloned().collect();
                if call.first().is_some_and(|path| path.rsplit('/').next() == Some(program)) {
                    calls.push(call);
                }
            }
        }
    }
    calls
}
