//! The one call that unauthenticated peers may make.

use cairn_api::{self as api, public_server};
use cairn_channel::ConnectionId;
use cairn_channel::statement::Member;
use cairn_model::{Digest, Record};
use cairn_os::tasks::lock;
use tonic::{Request, Response, Status};

use super::{Reply, Target, open};

/// Far more connections than can get a quote while an unauthenticated peer's lasts.
const REMEMBERED: usize = 1024;

#[tonic::async_trait]
impl public_server::Public for Target {
    async fn get_statement(&self, request: Request<api::GetStatementRequest>) -> Reply<api::SignedStatement> {
        let (caller, request) = open(request)?;
        let quoted_value = Digest::try_from(request.quoted_value.as_slice())?;
        self.take_turn(caller.connection)?;
        let plane = self.plane()?;
        let mut members = Vec::new();
        if request.members {
            // The first check spares the caller a time-out. Only the second proves that the list is current.
            plane.store.require_quorum()?;
            plane.store.catch_up().await.map_err(|_| Status::unavailable("this control plane has no etcd quorum"))?;
            members.extend(plane.store.view().records.values().filter_map(|record| listed(record)));
        }
        self.node.statement(members, quoted_value).map(Response::new)
    }
}

impl Target {
    /// Each connection costs a quote, and those are limited.
    fn take_turn(&self, connection: ConnectionId) -> Result<(), Status> {
        let mut answered = lock(&self.answered);
        if answered.contains(&connection) {
            return Err(Status::resource_exhausted("a connection gets one statement; connect again"));
        }
        answered.truncate(REMEMBERED - 1);
        answered.push_front(connection);
        Ok(())
    }
}

fn listed(record: &Record) -> Option<Member> {
    let node = record.node.as_ref().filter(|_| record.is_live())?;
    let (name, failed) = (record.name.clone(), record.failure().is_some());
    Some(Member { name, id: record.id, role: node.role, address: node.status.address, failed })
}
