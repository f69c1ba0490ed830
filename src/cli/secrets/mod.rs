//! `cairn secrets`: how the workspace keeps the owner's secrets.

mod document;
mod fetch;
mod folder;

use anyhow::Result;
use clap::Subcommand;
use serde_json::json;

use super::Context;
use super::passphrase::Passphrase;
use super::workspace::Workspace;
pub use document::Secrets;
pub use fetch::Fetch;
pub use folder::{Folder, Form};

#[derive(Subcommand)]
pub enum Command {
    /// Keep the secrets under a passphrase, or change it
    Encrypt,
    /// Keep the secrets in plain files
    Decrypt,
    /// Take the secrets from a command, which must print what `export` does
    #[command(name = "use-command")]
    Fetch {
        /// The program and its arguments. It runs in the workspace folder, with no shell
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    /// Print the secrets, to be stored in a KMS
    Export,
    /// Print new secrets, to be stored in a KMS before `cairn new --secrets-command`
    Generate,
}

pub fn run(command: Command, context: &Context) -> Result<()> {
    match command {
        Command::Encrypt => convert(context, |name| Passphrase::choose(name).map(Form::Passphrase)),
        Command::Decrypt => convert(context, |_| Ok(Form::Plain)),
        Command::Fetch { command } => convert(context, |_| Ok(Form::Command(Fetch { command }))),
        Command::Export => {
            let owner = Workspace::open(context)?.owner()?;
            print(&Secrets::new(owner.key, owner.secrets), context)
        }
        Command::Generate => print(&Secrets::random(), context),
    }
}

fn convert(context: &Context, choose: impl FnOnce(&str) -> Result<Form>) -> Result<()> {
    let workspace = Workspace::open(context)?;
    let (name, text) = match workspace.convert_secrets(|| choose(&workspace.folder().display().to_string()))? {
        Form::Plain => ("plain", "The secrets are in plain files."),
        Form::Passphrase(_) => {
            ("passphrase", "The secrets are encrypted. Earlier copies of the folder are as they were.")
        }
        Form::Command(_) => ("command", "The secrets come from the command. The workspace keeps no copy of them."),
    };
    context.output.result(&json!({ "secrets": name }), text)
}

fn print(secrets: &Secrets, context: &Context) -> Result<()> {
    context.output.result(secrets, str::from_utf8(&secrets.to_json()?)?)
}
