//! How many calls one worker or operator may have open, on all its connections together.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use cairn_channel::{Caller, Principal, Who};
use cairn_model::{NodeId, OperatorId, Role};
use cairn_os::tasks::lock;
use cairn_trust::gate;
use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame};
use tonic::Status;
use tonic::body::Body;

/// A worker needs four, and its dead connections may hold some more until they are noticed.
const MAX_CALLS: usize = 64;
/// The replies to these are made for one caller, and take up to megabytes until it has read them.
const BULKY: [&str; 4] =
    [gate::READ_LOGS, "/cairn.v1.Diagnosis/GetReport", "/cairn.v1.Audit/ExportAudit", "/cairn.v1.Registry/GetCluster"];
const MAX_BULKY_CALLS: usize = 8;

#[derive(Clone, Default)]
pub struct Quota(Arc<Mutex<HashMap<Account, usize>>>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Account {
    Worker(NodeId),
    Operator(OperatorId),
    Bulky(OperatorId),
}

/// One open call.
pub struct Permit {
    quota: Quota,
    account: Account,
}

/// A part of a reply that the caller has not taken yet.
struct Unsent {
    bytes: Bytes,
    _permit: Arc<Permit>,
}

impl Quota {
    /// The owner and control planes are trusted, and all others have a limit for each connection.
    pub fn take(&self, path: &str, caller: &Caller) -> Result<Option<Permit>, Status> {
        let Who::Certified { principal, .. } = &caller.who else { return Ok(None) };
        let (account, limit, what) = match *principal {
            Principal::Node { id, role: Role::Worker } => (Account::Worker(id), MAX_CALLS, "calls"),
            Principal::Operator { id } if BULKY.contains(&path) => {
                (Account::Bulky(id), MAX_BULKY_CALLS, "reads of logs and reports")
            }
            Principal::Operator { id } => (Account::Operator(id), MAX_CALLS, "calls"),
            Principal::Node { .. } | Principal::Owner => return Ok(None),
        };
        let mut accounts = lock(&self.0);
        let open = accounts.entry(account).or_default();
        if *open >= limit {
            let message = format!("{principal} is at the limit of {limit} open {what} on this node; end one first");
            return Err(Status::resource_exhausted(message));
        }
        *open += 1;
        Ok(Some(Permit { quota: self.clone(), account }))
    }
}

impl Permit {
    /// Keeps the call open for as long as this reply.
    pub fn cover(self, body: Body) -> Body {
        let permit = Arc::new(self);
        Body::new(body.map_frame(move |frame: Frame<Bytes>| match permit.account {
            // HTTP/2 may still hold the bytes when the body has ended.
            Account::Bulky(_) => frame.map_data(|bytes| Bytes::from_owner(Unsent { bytes, _permit: permit.clone() })),
            _ => frame,
        }))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut accounts = lock(&self.quota.0);
        if let Some(open) = accounts.remove(&self.account).filter(|open| *open > 1) {
            accounts.insert(self.account, open - 1);
        }
    }
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
