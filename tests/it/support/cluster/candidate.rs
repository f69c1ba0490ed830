//! A pristine machine that the test itself speaks for, to send what no agent would.

use cairn_api as api;
use cairn_api::registry_client::RegistryClient;
use cairn_channel as channel;
use cairn_kube::kubelet::KubeletKey;
use cairn_model::{NodeId, Secret, SigningKey};
use cairn_trust::Attester;
use tonic::Status;
use tonic::transport::Channel;

use super::{Lab, Node};
use crate::support::tpm::Swtpm;

pub struct Candidate {
    pub id: NodeId,
    pub attester: Attester,
    _tpm: Swtpm,
}

impl Candidate {
    pub fn new(lab: &Lab, swtpm: Swtpm) -> Self {
        let (hardware, key) = (swtpm.open(), SigningKey::random());
        hardware.measure_configuration(format!("owner_key = '{}'\n", lab.owner().key.public()).as_bytes()).unwrap();
        let id = key.public().node_id();
        Self { id, attester: Attester::new(hardware, key, Secret::random().wireguard_key()), _tpm: swtpm }
    }

    /// Whole, but for an approval.
    pub fn request(name: &str) -> api::JoinRequest {
        api::JoinRequest {
            name: name.into(),
            underlay: "192.0.2.250/24".into(),
            kubernetes_version: Node::components().version,
            components: Node::components().reference().to_string(),
            kubelet_key: KubeletKey::generate().unwrap().public().unwrap(),
            approval: None,
            provider_id: String::new(),
        }
    }

    pub fn dial(&self, lab: &Lab, control_plane: &Node) -> Channel {
        let (owner, endpoint) = (lab.owner(), control_plane.endpoint());
        lab.run(channel::dial_join(&endpoint, &self.attester, owner.key.public(), owner.cluster())).unwrap()
    }

    pub fn join(&self, lab: &Lab, control_plane: &Node, request: api::JoinRequest) -> Result<api::Ticket, Status> {
        let mut client = RegistryClient::new(self.dial(lab, control_plane));
        Ok(lab.run(client.join(request))?.into_inner().ticket.expect("it waits for approval"))
    }
}
