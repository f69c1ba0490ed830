//! Calls to another member, which may be behind NAT.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_channel::{self as channel, Expect};
use cairn_model::{Endpoint, Record, ports};
use futures::FutureExt;
use tokio::time::sleep;
use tonic::transport::Channel;

use super::Member;

/// The underlay comes first, since the call may be what repairs the mesh.
const HEAD_START: Duration = Duration::from_secs(1);

impl Member {
    /// Through the underlay, or else through the mesh. If both fail, the error is the underlay's.
    pub async fn dial(&self, record: &Record) -> Result<Channel> {
        let (credentials, id) = (self.credentials(), record.id);
        let outside = record.agent().context("it runs no agent")?;
        let inside: Endpoint = SocketAddr::from((record.addresses.mesh, ports::AGENT)).into();
        let direct = channel::dial_member(&outside, &credentials, Expect::Node(id));
        let meshed = async {
            sleep(HEAD_START).await;
            channel::dial_member(&inside, &credentials, Expect::Node(id)).await
        };
        // Swapped, so that the first success ends the join.
        let swap = |dialled: Result<Channel, channel::Error>| dialled.map_or_else(Ok, Err);
        match tokio::try_join!(direct.map(swap), meshed.map(swap)) {
            Err(channel) => Ok(channel),
            Ok((error, _)) => Err(error.into_inner()),
        }
    }
}
