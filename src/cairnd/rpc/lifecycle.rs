//! The calls that unlock, find, reboot and reset a node.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use cairn_api::{self as api, field};
use cairn_channel::{Caller, Principal, Who};
use cairn_model::{BootId, Invalid, JoinConfig, NodeId, Secret, ports};
use tonic::Status;

use super::status_of;
use crate::status::State;
use crate::{Agent, Exit, Next, disk, revocations, unlocking};

pub fn recover(agent: &Agent, key: api::DiskKey) -> Result<(), Status> {
    let floor = key.revocations;
    if agent.member.get().is_some() && floor > 0 {
        return revocations::hear(agent, floor).map_err(status_of);
    }
    let key = Secret::try_from(key)?;
    match (agent.header.get(), agent.status.state()) {
        (Some(header), _) => unlock(agent, header, &key, floor),
        _ if agent.returning.is_some() => Ok(()),
        (None, State::Starting) => Err(Status::unavailable(agent.status.explain("the node is still starting"))),
        (None, _) => Err(Status::failed_precondition(agent.status.explain("this node has no disk that a key opens"))),
    }
}

pub fn unlock(agent: &Agent, header: &crate::header::Header, key: &Secret, floor: u64) -> Result<(), Status> {
    unlocking::accept(agent, header, key, floor, None).map_err(status_of)?;
    tracing::info!("the owner gave the disk key");
    Ok(())
}

pub fn announce(
    agent: &Agent,
    caller: &Caller,
    request: api::AnnounceRequest,
) -> Result<api::AnnounceResponse, Status> {
    if !(1..=JoinConfig::MAX_ENDPOINTS).contains(&request.control_planes.len()) {
        return Err(Invalid(format!("name 1 to {} control planes", JoinConfig::MAX_ENDPOINTS)).into());
    }
    let parse = |(id, address): (&String, &String)| Ok((field("node_id", id)?, field("address", address)?));
    let places: Vec<(NodeId, IpAddr)> = request.control_planes.iter().map(parse).collect::<Result<_, Invalid>>()?;
    agent.hint(places.iter().map(|(_, address)| SocketAddr::new(*address, ports::AGENT).into()));

    // While the registry can be reached, only it says where a node is.
    if let Some(member) = agent.member.get().filter(|member| member.is_lost(agent.environment.timing)) {
        let speaks_for = |node| match caller.who {
            Who::Certified { principal: Principal::Node { id, .. }, .. } => id == node,
            _ => true,
        };
        places.into_iter().filter(|(id, _)| speaks_for(*id)).for_each(|(id, address)| member.relocate(id, address));
    }
    Ok(api::AnnounceResponse { address: address(agent) })
}

pub fn describe(agent: &Agent) -> api::Description {
    api::Description {
        state: agent.status.state().to_string(),
        lifecycle: 0,
        error: agent.status.error(),
        boot_id: agent.boot.to_string(),
        address: address(agent),
        deed: agent.deed.borrow().as_ref().map(|deed| deed.message().clone()),
    }
}

pub fn reboot(agent: &Agent, request: &api::PowerRequest) -> Result<(), Status> {
    if is_for_this_boot(agent, request)? {
        agent.end(Next::Exit(Exit::Reboot));
    }
    Ok(())
}

pub async fn reset(agent: &Arc<Agent>, request: &api::PowerRequest) -> Result<(), Status> {
    if is_for_this_boot(agent, request)? {
        // On its own, so that it is finished whatever becomes of the caller.
        let done = tokio::spawn(disk::reset(agent.clone())).await;
        done.unwrap_or_else(|error| Err(error.into())).map_err(status_of)?;
    }
    Ok(())
}

fn is_for_this_boot(agent: &Agent, request: &api::PowerRequest) -> Result<bool, Invalid> {
    Ok(field::<BootId>("boot_id", &request.boot_id)? == agent.boot)
}

fn address(agent: &Agent) -> String {
    agent.underlay().map(|underlay| underlay.address.addr().to_string()).unwrap_or_default()
}
