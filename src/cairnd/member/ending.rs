//! What the end of a session tells a member.

use std::error::Error;

use cairn_api::Reason;
use tonic::{Code, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The registry has dropped this node.
    Removed,
    /// A later boot holds this node's identity.
    Superseded,
    /// The control plane will not serve this node for now, and that may last: the node may be isolated.
    Deferred,
    /// Any other answer of the control plane.
    Failed,
    /// No answer came, so another path may bring one.
    Unanswered,
}

#[derive(Debug)]
pub struct Ended {
    pub ending: Ending,
    pub cause: String,
}

impl From<Status> for Ended {
    /// A removal and a power-off cannot be undone, so they take a typed reason. A code alone has many causes.
    fn from(status: Status) -> Self {
        let ending = match Reason::of(&status) {
            // A status with a source was made on this side, from a broken connection.
            _ if status.source().is_some() => Ending::Unanswered,
            Reason::Removed => Ending::Removed,
            Reason::Superseded => Ending::Superseded,
            _ if status.code() == Code::FailedPrecondition => Ending::Deferred,
            _ => Ending::Failed,
        };
        Self { ending, cause: cairn_api::explain(&status) }
    }
}

impl From<anyhow::Error> for Ended {
    fn from(error: anyhow::Error) -> Self {
        Self { ending: Ending::Unanswered, cause: format!("{error:#}") }
    }
}

#[cfg(test)]
mod tests {
    use cairn_model::NodeId;
    use cairn_registry::{View, membership};

    use super::*;

    /// As the caller gets it.
    fn ending(status: Status) -> Ending {
        let response = status.into_http::<()>();
        Ended::from(Status::from_header_map(response.headers()).unwrap()).ending
    }

    #[test]
    fn only_a_typed_reason_removes_a_node_or_powers_it_off() {
        for code in [Code::NotFound, Code::PermissionDenied, Code::AlreadyExists] {
            assert_eq!(ending(Status::new(code, "REASON_REMOVED")), Ending::Failed, "{code:?}");
        }
        let id = NodeId([1; 16]);
        assert_eq!(ending(membership::unknown(id)), Ending::Failed, "it may be about another node");
        assert_eq!(ending(membership::not_live(id, &View::default())), Ending::Removed);
        assert_eq!(ending(Reason::Superseded.attach(Status::already_exists(""))), Ending::Superseded);

        let mut later = Status::not_found("");
        later.metadata_mut().insert("cairn-reason", "REASON_OF_A_LATER_RELEASE".parse().unwrap());
        assert_eq!(ending(later), Ending::Failed);
    }
}
