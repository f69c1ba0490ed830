//! From the agent's start to a node that serves evidence.

use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use cairn_api as api;
use cairn_channel::{self as channel, Deed, Server};
use cairn_cloud::{self as platform, Metadata};
use cairn_host::hardware::{Devices, Hardware};
use cairn_host::net::firewall::Firewall;
use cairn_kube::Paths;
use cairn_model::{Components, ports};
use cairn_trust::Attester;
use futures::FutureExt;
use prost::Message;
use tokio::sync::watch;

use super::audit::Audit;
use super::configuring::{Configuring, keep_underlay};
use super::joining::Invitation;
use super::saved::Saved;
use super::status::Status;
use super::systemd::notify;
use super::ticket::Ticket;
use super::{
    Agent, Environment, Exit, Image, Logs, Machine, Next, blocking, clock, cloud, filled, life, rpc, vouching,
};

const ETCD_VERSION_KEY: &str = "CAIRN_ETCD_VERSION=";
/// For the reply to the call that ends an agent. The caller copes if it is lost.
const LAST_REPLY: Duration = Duration::from_millis(250);

/// Runs the agent until the machine is to stop. After an error it can be run again in the same boot.
pub async fn run(environment: Environment, machine: Arc<dyn Machine>, logs: Logs) -> Result<Exit> {
    let mut hardware = None;
    loop {
        let agent = Arc::new(start(environment.clone(), machine.clone(), logs.clone(), hardware).await?);
        match serve(&agent).await? {
            Next::Exit(exit) => return Ok(exit),
            Next::Unlocked => hardware = Some(agent.hardware.clone()),
        }
    }
}

async fn serve(agent: &Arc<Agent>) -> Result<Next> {
    let listener = channel::listen((Ipv4Addr::UNSPECIFIED, ports::AGENT).into())?;
    let routes = rpc::routes(agent)?;
    notify::ready();
    let show_address = async {
        let mut changes = agent.underlay.subscribe();
        while changes.changed().await.is_ok() {
            agent.status.set_address(changes.borrow().as_ref().map(|underlay| underlay.address.addr()));
        }
    };
    let end = async {
        filled(&agent.next).await;
        tokio::time::sleep(LAST_REPLY).await;
        // No connection that saw a pristine node may outlast the next agent's extend.
        let _paused = agent.server.pause_attested(None).await;
        filled(&agent.next).await
    };
    let underlay = keep_underlay(&agent.environment, &agent.saved, agent.config.network.clone(), &agent.underlay);
    tokio::select! {
        next = end => Ok(next),
        Err(error) = underlay.boxed() => Err(error),
        Err(error) = cloud::attend(agent).boxed() => Err(error),
        never = clock::keep(agent).boxed() => match never {},
        never = vouching::run(agent).boxed() => match never {},
        never = super::upgrade::limit_trial(agent).boxed() => match never {},
        Err(error) = life::live(agent).boxed() => Err(error),
        _ = futures::future::join(agent.server.serve(listener, routes), show_address) => bail!("the server stopped"),
    }
}

async fn start(
    environment: Environment,
    machine: Arc<dyn Machine>,
    logs: Logs,
    hardware: Option<Hardware>,
) -> Result<Agent> {
    let status = Status::new();
    let image = read_image(&environment)?;
    let saved = Saved::under(&environment.root)?;
    let cloud = platform::recognise(&environment.root)?;
    let open = || {
        let (Environment { tcti, firmware_log, kernel, .. }, folder) = (environment.clone(), saved.folder.0.clone());
        blocking(move || Hardware::open(Devices { tcti: &tcti, firmware_log: &firmware_log, kernel }, cloud, &folder))
    };
    let opening = async {
        match hardware {
            Some(opened) => Ok(opened),
            None => open().await,
        }
    };
    // Before any link is up. A restarted agent leaves the rules of the earlier one.
    let closing = async {
        if saved.folder.ticket()?.is_some() {
            return Ok(());
        }
        Firewall::closed().apply().await
    };
    let (hardware, ()) = tokio::try_join!(opening, closing)?;

    let metadata = cloud.map(|cloud| Metadata::new(cloud, environment.services.clone(), &environment.root));
    let configuring = Configuring {
        environment: &environment,
        metadata: metadata.as_ref(),
        saved: &saved,
        status: &status,
        hardware: &hardware,
    };
    let (config, instance) = configuring.run().boxed().await?;

    let (keys, deed, returning) = match saved.unlocked()? {
        None => (saved.new_keys()?, None, None),
        // Before anything is served, so that a member's keys never appear in a pristine node's evidence.
        Some(unlocked) => {
            let deed = Deed::read(api::Deed::decode(unlocked.deed.as_slice())?, config.owner_key)?;
            let (hardware, identity) = (hardware.clone(), deed.identity);
            (unlocked.keys, Some(deed), Some(blocking(move || hardware.measure_identity(identity)).await?))
        }
    };
    let attester = Attester::new(hardware.clone(), keys.identity.clone(), keys.wireguard.wireguard_key());
    let attester =
        attester.with_cmdline(&std::fs::read_to_string(environment.root.join("proc/cmdline")).unwrap_or_default());
    let attester = attester.with_quote_service(metadata.clone().map(vouching::quote_service));
    let ticket = saved.folder.ticket()?.map(|message| Ticket::check(message, config.owner_key, &keys)).transpose()?;
    let agent = Agent {
        server: Server::new(attester.clone(), config.owner_key)?,
        invitation: watch::Sender::new(config.join.clone().map(|cluster| Invitation { cluster, approval: None })),
        underlay: watch::Sender::default(),
        clock: watch::Sender::default(),
        clock_turn: Default::default(),
        claim: watch::Sender::default(),
        paths: Paths::under(&environment.root),
        boot: saved.boot()?,
        audit: Audit::new(&saved)?,
        machine_id: watch::Sender::default(),
        header: OnceLock::new(),
        deed: watch::Sender::new(deed),
        disk_turn: Default::default(),
        hints: watch::Sender::default(),
        next: watch::Sender::default(),
        returning,
        member: OnceLock::new(),
        control_plane: OnceLock::new(),
        environment,
        machine,
        logs,
        status,
        image,
        config,
        instance,
        metadata,
        saved,
        keys,
        hardware,
        attester,
    };
    if let Some(ticket) = ticket {
        agent.server.set_credentials(ticket.credentials.clone());
        agent.claim(ticket, None);
    }
    Ok(agent)
}

fn read_image(environment: &Environment) -> Result<Image> {
    let read = || {
        let text = std::fs::read_to_string(environment.root.join("usr/lib/os-release"))?;
        let kubernetes = Components::from_os_release(&text)?;
        let etcd = text.lines().find_map(|line| line.strip_prefix(ETCD_VERSION_KEY)).context("it names no etcd")?;
        anyhow::Ok(Image { kubernetes, etcd_version: etcd.trim_matches('"').to_owned() })
    };
    read().context("this is not a Cairn node image")
}
