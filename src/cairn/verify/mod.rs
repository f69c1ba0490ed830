//! `cairn verify`: holds one node or a whole cluster against a policy, with no secret.

mod live;
mod report;
mod saved;

use std::path::{Path, PathBuf};

use anyhow::Result;
use cairn_attest::Policy;
use cairn_channel::archive;
use cairn_model::{Invalid, Role, ports};
use cairn_os::files;
use clap::Args;
use live::Start;

use super::context::Context;
use super::destination::Destination;
use super::input;
use super::workspace::{Contact, Workspace};

#[derive(Args)]
pub struct Arguments {
    /// A node's agent, or its name in the workspace [default: a control plane of the workspace]
    endpoint: Option<String>,
    /// What to accept [default: the workspace's policy.toml]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Attest every member that the endpoint lists. It must be a control plane
    #[arg(long)]
    all: bool,
    /// Keep the evidence in this file, also if it is refused. With -, on standard output
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Verify a file of --save again, offline. This proves less, and the result says what
    #[arg(long, value_name = "FILE", conflicts_with_all = ["endpoint", "save"])]
    saved: Option<PathBuf>,
}

pub async fn run(arguments: Arguments, context: &Context) -> Result<()> {
    let workspace = Workspace::open(context);
    let policy = match (&arguments.policy, &workspace) {
        (Some(path), _) => {
            input::read(path, |bytes| Policy::parse(bytes).and_then(|policy| policy.check_usable().map(|()| policy)))?
        }
        (None, Ok(workspace)) => workspace.policy()?,
        (None, Err(cause)) => return Err(Invalid(format!("give a policy with --policy; {cause:#}")).into()),
    };
    if let Some(path) = &arguments.saved {
        return saved::verify(path, &policy, arguments.all)?.conclude(context);
    }

    let contacts = workspace.as_ref().map_or(Ok(Vec::new()), Workspace::contacts)?;
    let starts = starts(arguments.endpoint.as_deref(), &contacts)?;
    let choose = |path| Destination::choose(path, "saved evidence of this endpoint", |file| began_at(file, &starts));
    let destination = arguments.save.as_deref().map(choose).transpose()?;
    let keep = destination.is_some();
    let plan = live::Plan { policy: &policy, contacts: &contacts, all: arguments.all, keep };
    let (mut report, visits) = plan.verify(&starts, &context.output).await?;
    report.refuse_removed(&workspace.as_ref().map_or(Ok(Vec::new()), Workspace::removed)?);
    let written = destination.map(|destination| destination.write(archive::write(&visits)?, files::PUBLIC));
    // The result is shown whatever became of the file, and its failure matters more.
    if let Some(Err(error)) = &written {
        context.output.note(format_args!("warning: the evidence was not saved: {error:#}"));
    }
    report.conclude(context).and(written.unwrap_or(Ok(())))
}

/// Whether the file is the evidence of an earlier run from one of these nodes.
fn began_at(file: &Path, starts: &[Start]) -> bool {
    let first = files::read(file, archive::MAX_BYTES).ok().and_then(|file| archive::read(&file).ok()?.next()?.ok());
    first.is_some_and(|first| {
        starts.iter().any(|start| start.endpoint.or_port(ports::AGENT).to_string() == first.endpoint)
    })
}

/// Where to begin, in order.
fn starts(named: Option<&str>, contacts: &[Contact]) -> Result<Vec<Start>, Invalid> {
    let wanted = |contact: &&Contact| match named {
        Some(name) => contact.name.as_str().eq_ignore_ascii_case(name),
        None => contact.role == Role::ControlPlane,
    };
    let start = |contact: &Contact| Start { endpoint: contact.endpoint.clone(), node: Some(contact.id) };
    let known: Vec<_> = contacts.iter().filter(wanted).map(start).collect();
    match named {
        Some(endpoint) if known.is_empty() => Ok(vec![Start { endpoint: endpoint.parse()?, node: None }]),
        _ => Ok(known),
    }
}
