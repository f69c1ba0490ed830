//! What the end of a session tells a member, and whom it tries next.

use std::collections::VecDeque;
use std::error::Error;

use cairn_api::Reason;
use cairn_model::{NodeId, Record};
use cairn_trust::Route;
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

/// Every control plane on the underlay, and then through the mesh those that did not answer.
pub struct Attempts {
    own: NodeId,
    waiting: VecDeque<(Record, Route)>,
}

impl Attempts {
    pub fn new(own: NodeId, control_planes: Vec<Record>) -> Self {
        Self { own, waiting: control_planes.into_iter().map(|record| (record, Route::Underlay)).collect() }
    }

    pub fn pop(&mut self) -> Option<(Record, Route)> {
        self.waiting.pop_front()
    }

    pub fn note(&mut self, record: Record, route: Route, ending: Ending) {
        if ending == Ending::Unanswered && route == Route::Underlay && record.id != self.own {
            self.waiting.push_back((record, Route::Mesh));
        }
    }
}

#[cfg(test)]
mod tests {
    use cairn_registry::{View, membership};

    use super::*;

    /// As the caller gets it.
    fn ending(status: Status) -> Ending {
        let response = status.into_http::<()>();
        Ended::from(Status::from_header_map(response.headers()).unwrap()).ending
    }

    #[test]
    fn only_another_control_plane_that_gave_no_answer_is_tried_through_the_mesh_and_last() {
        let sample: Vec<Record> =
            serde_json::from_str(include_str!("../../../tests/samples/node-v1/state/control-planes.json")).unwrap();
        let endings = [Ending::Unanswered, Ending::Unanswered, Ending::Failed, Ending::Deferred];
        let planes = (0..4).map(|number| Record { id: NodeId([number; 16]), ..sample[0].clone() });
        let mut attempts = Attempts::new(NodeId([0; 16]), planes.collect());
        let mut tried = Vec::new();
        while let Some((record, route)) = attempts.pop() {
            let number = record.id.0[0];
            tried.push((number, route));
            attempts.note(record, route, endings[usize::from(number)]);
        }
        assert_eq!(tried[..4], [0, 1, 2, 3].map(|number| (number, Route::Underlay)));
        assert_eq!(tried[4..], [(1, Route::Mesh)]);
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
