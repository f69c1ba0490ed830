//! `cairn secrets`: changes the form of the owner's secrets, or prints them.

use anyhow::{Context as _, Result};
use clap::Subcommand;
use serde_json::json;

use super::context::Context;
use super::passphrase::Passphrase;
use super::secrets::{Fetch, Form, Secrets};
use super::workspace::{Workspace, user};
use super::{kubeconfig, operator, vpn};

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
    let (name, text) = match workspace.convert_secrets(|| choose(&workspace.folder.display().to_string()))? {
        Form::Plain => ("plain", "The secrets are in plain files."),
        Form::Passphrase(_) => {
            ("passphrase", "The secrets are encrypted. Earlier copies of the folder are as they were.")
        }
        Form::Command(_) => ("command", "The secrets come from the command. The workspace keeps no copy of them."),
    };
    let vpn_keys = workspace.owner().and_then(|owner| workspace.secrets().vpn_keys(&owner.secrets));
    vpn_keys.context("the secrets are converted, but not the keys of `cairn vpn`")?;
    kubeconfig::take_key_out(&workspace).context("the secrets are converted, but the kubeconfig is as it was")?;
    let left = keys_to_hand_over(&workspace);
    let advice: String =
        left.iter().map(|file| format!("\nMove {file} out of the workspace: it holds a plain key.")).collect();
    context.output.result(&json!({ "secrets": name, "plain_keys": left }), format_args!("{text}{advice}"))
}

/// The files with a key that an encrypted workspace should not have. Each may be its user's only copy, so they stay.
fn keys_to_hand_over(workspace: &Workspace) -> Vec<String> {
    let operators = workspace.path(operator::FOLDER).read_dir().into_iter().flatten().flatten();
    let files = operators.map(|folder| folder.path().join(user::FILE)).chain([workspace.path(vpn::FILE)]);
    let files = files.filter(|file| file.exists() && workspace.forbids_keys_at(file));
    files.map(|file| file.display().to_string()).collect()
}

fn print(secrets: &Secrets, context: &Context) -> Result<()> {
    context.output.result(secrets, str::from_utf8(&secrets.to_json()?)?)
}
