//! The parts of the reference that are written from the code.

use std::{fs, process};

use cairn::Cli;
use cairn_attest::RefusalCode;
use clap::{Arg, Command, CommandFactory};

use super::page::root;

type Writer = fn() -> String;

pub const PARTS: &[(&str, Writer)] = &[
    ("commands", commands),
    ("services", services),
    ("sysctls", sysctls),
    ("arguments", arguments),
    ("refusals", refusals),
    ("metrics", metrics),
    ("controllers", controllers),
];

fn commands() -> String {
    let mut cairn = Cli::command().disable_help_subcommand(true);
    cairn.build();
    let mut text = String::from("Every command takes:\n\n");
    text.extend(cairn.get_arguments().filter(|argument| argument.is_global_set()).map(argument));
    for command in leaves(&cairn) {
        let mut command = command.clone();
        let usage = command.render_usage().to_string();
        let usage = usage.trim_start_matches("Usage: ");
        let (name, about) = (command.get_bin_name().unwrap(), command.get_about().unwrap());
        text += &format!("\n## {name}\n\n{about}.\n\n```text\n{usage}\n```\n");
        let is_own = |one: &&Arg| !one.is_global_set() && !one.is_hide_set() && one.get_id() != "help";
        let arguments: String = command.get_arguments().filter(is_own).map(argument).collect();
        if !arguments.is_empty() {
            text += &format!("\n{arguments}");
        }
    }
    text
}

fn leaves(command: &Command) -> Vec<&Command> {
    if command.has_subcommands() {
        command.get_subcommands().filter(|command| !command.is_hide_set()).flat_map(leaves).collect()
    } else {
        vec![command]
    }
}

fn argument(argument: &Arg) -> String {
    let short = argument.get_short().map(|short| format!("`-{short}`, ")).unwrap_or_default();
    let mut line = format!("- {short}`{argument}`");
    if let Some(help) = argument.get_help() {
        line += &format!(": {help}");
    }
    // A switch has the values true and false, which nobody types.
    if argument.get_action().takes_values() {
        let values: Vec<String> = argument.get_possible_values().iter().map(|one| one.get_name().into()).collect();
        if !values.is_empty() {
            line += &format!(" [one of: {}]", values.join(", "));
        }
        if let Some(default) = argument.get_default_values().first() {
            line += &format!(" [default: {}]", default.display());
        }
    }
    line + "\n"
}

/// Each service and RPC of `proto/`, with the comment above it.
fn services() -> String {
    let folder = fs::read_dir(root().join("proto/cairn/v1")).unwrap();
    let mut files: Vec<_> = folder.map(|file| file.unwrap().path()).collect();
    files.sort();
    let mut text = String::new();
    for file in files {
        let (source, mut comment) = (fs::read_to_string(file).unwrap(), Vec::new());
        let mut service = "";
        for line in source.lines().map(str::trim) {
            if let Some(words) = line.strip_prefix("// ") {
                comment.push(words);
                continue;
            }
            if let Some(rest) = line.strip_prefix("service ") {
                service = rest.trim_end_matches([' ', '{']);
                text += &format!("\n### {service}\n\n{}\n\n", comment.join("\n"));
            } else if let Some(rest) = line.strip_prefix("rpc ") {
                let (name, types) = rest.trim_end_matches(';').split_at(rest.find('(').unwrap());
                text += &format!("- **`{service}/{name}`** `{types}`\n");
                text.extend(comment.iter().map(|words| format!("  {words}\n")));
            }
            comment.clear();
        }
    }
    assert!(text.contains("`Node/Init`"), "{text}");
    text
}

/// Each variant of [`RefusalCode`], with the comment above it.
fn refusals() -> String {
    let source = fs::read_to_string(root().join("src/attest/refusals.rs")).unwrap();
    let (_, rest) = source.split_once("pub enum RefusalCode {\n").unwrap();
    let (variants, _) = rest.split_once("\n}").unwrap();
    let (mut text, mut comment) = (String::from("| Code | Meaning |\n|---|---|\n"), Vec::new());
    for line in variants.lines().map(str::trim).filter(|line| !line.starts_with('#')) {
        if let Some(words) = line.strip_prefix("/// ") {
            comment.push(words);
            continue;
        }
        let words =
            line.trim_end_matches(',').chars().flat_map(|c| c.is_uppercase().then_some('-').into_iter().chain([c]));
        let code = words.skip(1).collect::<String>().to_lowercase();
        assert_eq!(serde_json::from_value::<RefusalCode>(code.as_str().into()).unwrap().to_string(), code);
        text += &format!("| `{code}` | {} |\n", comment.join(" "));
        comment.clear();
    }
    text
}

/// Each metric that the agent puts on its page, from the call that has its name, its help and its label.
fn metrics() -> String {
    let source = fs::read_to_string(root().join("src/cairnd/diagnosis/metrics.rs")).unwrap();
    let (_, rest) = source.split_once("fn render(").unwrap();
    let (body, _) = rest.split_once("\n}").unwrap();
    let (mut text, mut help) = (String::from("| Metric | Label | Meaning |\n|---|---|---|\n"), "");
    for statement in body.split(';') {
        let strings: Vec<&str> = statement.split('"').skip(1).step_by(2).collect();
        if statement.contains("let help = ") {
            help = strings[0];
        } else if let Some(name) = strings.first().filter(|_| statement.contains("page.")) {
            let suffix = if statement.contains("page.counters(") { "_total" } else { "" };
            let label = strings.get(2).map(|label| format!("`{label}`")).unwrap_or_default();
            text += &format!("| `cairn_{name}{suffix}` | {label} | {} |\n", strings.get(1).unwrap_or(&help));
        }
    }
    assert!(text.contains("`cairn_node_state`"), "{text}");
    text
}

fn controllers() -> String {
    let mut grep = process::Command::new("grep");
    grep.args(["-roE", r#"(\.controller|\bduty)\("[a-z-]+"\)"#, "src/cairnd", "--exclude=controller.rs"]);
    let found = String::from_utf8(grep.current_dir(root()).output().unwrap().stdout).unwrap();
    let link = |line: &str| {
        let (file, call) = line.split_once(':').unwrap();
        format!("[`{}`](../../{file})", call.split('"').nth(1).unwrap())
    };
    let mut links: Vec<String> = found.lines().map(link).collect();
    assert!(links.len() > 20, "{found}");
    links.sort();
    links.join(",\n")
}

fn sysctls() -> String {
    words("src/model/settings/sysctls.rs", "ALLOWED")
}

fn arguments() -> String {
    let lists = [
        ("API server", "API_SERVER"),
        ("Kubelet", "KUBELET"),
        ("Feature gates", "GATES"),
        ("Admission plugins", "ADMISSION_PLUGINS"),
    ];
    lists.map(|(title, name)| format!("**{title}:**\n{}\n\n", words("src/model/settings/allowed.rs", name))).concat()
}

/// The names that a constant lists, in a string or in rows that each end with one.
fn words(file: &str, name: &str) -> String {
    let source = fs::read_to_string(root().join(file)).unwrap();
    let mut names = names(&source, name);
    names.sort_unstable();
    names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(",\n")
}

fn names<'a>(source: &'a str, name: &str) -> Vec<&'a str> {
    let (_, rest) = source.split_once(&format!("const {name}: ")).expect(name);
    let (_, value) = rest.split_once(" = ").unwrap();
    let (value, _) = value.split_once(";\n").unwrap();
    let last_string = |row: &'a str| row.rsplit('"').nth(1).expect(row).split_whitespace().filter(|word| *word != "\\");
    if !value.starts_with("&[") {
        return last_string(value).collect();
    }
    let rows = value.lines().map(str::trim).filter(|row| row.ends_with(',') && !row.starts_with("//"));
    // A row that both programs share is a constant of its own.
    let row = |row: &'a str| match row.starts_with('(') {
        true => last_string(row).collect(),
        false => names(source, row.trim_end_matches(',')),
    };
    rows.flat_map(row).collect()
}
