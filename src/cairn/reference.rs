//! `cairn completions` and `cairn man-pages`, both made from the definitions that parse the command line.

use std::fs;
use std::path::Path;

use anyhow::Result;
use cairn_model::Invalid;
use clap::Command;
use clap_complete::Shell;
use serde_json::json;

use super::context::Context;

pub fn completions(mut cli: Command, shell: Shell, context: &Context) -> Result<()> {
    // Not straight to standard output, since the generator panics when a pipe closes.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut cli, "cairn", &mut script);
    let script = String::from_utf8(script)?;
    context.output.result(&json!({ "shell": shell.to_string(), "script": script }), &script)
}

pub fn man_pages(cli: Command, folder: &Path, context: &Context) -> Result<()> {
    let shown = folder.display().to_string();
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(cli, folder))
        .map_err(|error| Invalid(format!("cannot write to {shown}: {error}; name another folder")))?;
    context.output.result(&json!({ "folder": shown }), format_args!("Wrote the man pages to {shown}"))
}
