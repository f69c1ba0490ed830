//! From the agent's start to a node that serves evidence, and on to membership.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail};
use futures::FutureExt;
use tokio::sync::watch;

use super::joining::{self, Invitation};
use super::saved::Saved;
use super::status::{State, Status};
use super::ticket::Ticket;
use super::{Agent, Environment, Image, Logs, Machine, blocking, filled, member, rpc};
use crate::channel::{self, Attester, Server};
use crate::host::net::firewall::Firewall;
use crate::host::net::{mesh, underlay};
use crate::host::tpm::Tpm;
use crate::model::{AgentEvent, Components, NodeConfig, ports};
use crate::platform;

const ETCD_VERSION_KEY: &str = "CAIRN_ETCD_VERSION=";

/// Runs the agent. It returns only an error that calls for a fresh start, and can be run again in the same boot.
pub async fn run(environment: Environment, machine: Arc<dyn Machine>, logs: Logs) -> Result<Infallible> {
    let agent = Arc::new(start(environment, machine, logs).await?);
    let listener = channel::listen((Ipv4Addr::UNSPECIFIED, ports::AGENT).into())?;
    let routes = rpc::routes(&agent)?;
    let resolv_conf = agent.saved.resolv_conf();
    let show_address = async {
        let mut changes = agent.underlay.subscribe();
        while changes.changed().await.is_ok() {
            agent.status.set_address(changes.borrow().as_ref().map(|underlay| underlay.address.addr()));
        }
    };
    tokio::select! {
        Err(error) = underlay::run(agent.config.network.clone(), &resolv_conf, &agent.underlay).boxed() => Err(error),
        Err(error) = live(&agent).boxed() => Err(error),
        _ = futures::future::join(agent.server.serve(listener, routes), show_address) => bail!("the server stopped"),
    }
}

async fn start(environment: Environment, machine: Arc<dyn Machine>, logs: Logs) -> Result<Agent> {
    let status = Status::new();
    let image = read_image(&environment)?;
    let saved = Saved::under(&environment.root)?;
    let (tcti, firmware_log, folder) = (environment.tcti.clone(), environment.firmware_log.clone(), saved.folder());
    let opening = blocking(move || Tpm::open(&tcti, &firmware_log, &folder));
    // Before any link is up. A restarted agent leaves the rules of the earlier one.
    let closing = async {
        if saved.ticket()?.is_some() {
            return Ok(());
        }
        Firewall { mesh_link: mesh::LINK.into(), ranges: None, kubernetes_api: false, node_ports: false }.apply().await
    };
    let (tpm, ()) = tokio::try_join!(opening, closing)?;

    let bytes = match tpm.events().into_iter().next() {
        Some(AgentEvent::Configuration(measured)) => measured,
        _ => status.step("reading the configuration", || async { read_configuration(&environment) }).await,
    };
    let (measuring, measured) = (tpm.clone(), bytes.clone());
    blocking(move || measuring.measure_configuration(&measured)).await?;
    let config = match NodeConfig::parse(&bytes) {
        Ok(config) => config,
        Err(cause) => {
            // It is measured, so no other can be used in this boot.
            status.fail(&format!("the configuration is not valid: {cause}; correct it and boot again"));
            std::future::pending().await
        }
    };

    let keys = saved.keys()?;
    let attester = Attester::new(tpm.clone(), keys.identity.clone(), keys.wireguard.wireguard_key());
    let ticket = saved.ticket()?.map(|message| Ticket::check(message, config.owner_key, &keys)).transpose()?;
    let agent = Agent {
        server: Server::new(attester.clone(), config.owner_key)?,
        invitation: watch::Sender::new(config.join.clone().map(|cluster| Invitation { cluster, approval: None })),
        underlay: watch::Sender::default(),
        claim: watch::Sender::default(),
        member: OnceLock::new(),
        control_plane: OnceLock::new(),
        environment,
        machine,
        logs,
        status,
        image,
        config,
        saved,
        keys,
        tpm,
        attester,
    };
    if let Some(ticket) = ticket {
        agent.server.set_credentials(ticket.credentials.clone());
        agent.claim(ticket, None);
    }
    Ok(agent)
}

async fn live(agent: &Arc<Agent>) -> Result<Infallible> {
    filled(&agent.underlay).await;
    if agent.claimed().is_none() {
        if !agent.status.step("looking at the state disk", || agent.machine.is_disk_blank()).await {
            agent.status.set_state(State::Locked);
            agent.status.fail(super::status::LOCKED);
            return std::future::pending().await;
        }
        agent.status.set_state(State::Pristine);
    }
    // If Init comes first, this drops the Join with its connection.
    let claim = tokio::select! {
        biased;
        claim = filled(&agent.claim) => claim,
        ticket = joining::obtain_ticket(agent) => agent.claim(ticket, None),
    };

    agent.status.set_state(State::Joining);
    agent.status.progress("measuring the node's identity");
    // First, so that an agent that dies during the extend still knows who it was becoming.
    agent.saved.save_ticket(&claim.ticket.message)?;
    let paused = agent.server.pause_attested(claim.connection).await;
    let (tpm, identity) = (agent.tpm.clone(), claim.ticket.identity());
    let measured = blocking(move || tpm.measure_identity(identity)).await?;
    agent.server.set_credentials(claim.ticket.credentials.clone());
    drop(paused);

    member::bring_up(agent, &claim.ticket, &measured).await?;
    agent.status.set_state(State::Member);
    std::future::pending().await
}

fn read_configuration(environment: &Environment) -> Result<Vec<u8>> {
    let (source, bytes) = platform::configuration(&environment.root)?
        .context("there is none; write one with `cairn config node`, and pass it by fw_cfg or SMBIOS")?;
    tracing::info!("the configuration comes from {source}");
    Ok(bytes)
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
