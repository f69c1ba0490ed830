//! The reference leaves out no command and no RPC.

use std::collections::BTreeSet;
use std::fs;

use cairn::Cli;
use clap::{Command, CommandFactory};

use super::assert_none;
use super::page::{Page, root};

/// The list of commands, and the pages that it leaves a family to.
const COMMAND_PAGES: [&str; 6] = ["commands", "install", "local", "image", "systemd", "evidence"];

#[test]
fn every_command_is_in_the_reference() {
    let pages = COMMAND_PAGES.map(|name| Page::read(&format!("docs/{name}.md")));
    let is_listed = |command: &str| {
        pages.iter().any(|page| {
            // A family's own page may leave out the family's name.
            let own = command.split_once(' ').filter(|(family, _)| page.name == format!("docs/{family}.md"));
            let short = own.map_or(command, |(_, rest)| rest);
            page.text.contains(&format!("cairn {command}"))
                || page.spans.iter().any(|span| format!("{span} ").starts_with(&format!("{short} ")))
        })
    };
    let mut commands: Vec<String> = Cli::command().get_subcommands().flat_map(leaves).collect();
    assert!(commands.iter().any(|command| command == "node add"), "{commands:?}");
    commands.retain(|command| !is_listed(command));
    assert_none(&commands.iter().map(|command| format!("it lacks `cairn {command}`")).collect::<Vec<_>>());
}

fn leaves(command: &Command) -> Vec<String> {
    let name = command.get_name();
    if command.is_hide_set() {
        Vec::new()
    } else if command.has_subcommands() {
        command.get_subcommands().flat_map(leaves).map(|rest| format!("{name} {rest}")).collect()
    } else {
        vec![name.to_owned()]
    }
}

#[test]
fn the_api_lists_every_rpc_and_no_other() {
    let mut declared = BTreeSet::new();
    for file in fs::read_dir(root().join("proto/cairn/v1")).unwrap() {
        let (text, mut service) = (fs::read_to_string(file.unwrap().path()).unwrap(), String::new());
        for line in text.lines() {
            let mut words = line.trim().split([' ', '(']);
            match (words.next(), words.next()) {
                (Some("service"), Some(name)) => service = name.to_owned(),
                (Some("rpc"), Some(name)) => {
                    declared.insert(format!("{service}/{name}"));
                }
                _ => {}
            }
        }
    }
    let is_rpc = |span: &String| span.contains('/') && span.starts_with(char::is_uppercase);
    let listed: BTreeSet<String> = Page::read("docs/api.md").spans.into_iter().filter(is_rpc).collect();
    assert!(declared.contains("Node/Init"), "{declared:?}");
    let odd = declared.symmetric_difference(&listed);
    assert_none(&odd.map(|rpc| format!("{rpc} is in only one of proto/ and docs/api.md")).collect::<Vec<_>>());
}
