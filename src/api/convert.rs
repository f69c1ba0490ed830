//! Between messages and the model. Towards the model, every field is checked.

use cairn_attest::Policy;
use cairn_model::changes::Change;
use cairn_model::settings::Files;
use cairn_model::{
    Addresses, Approval, Attempt, AttestationStatus, CloudCredential, ClusterSecrets, ClusterSpec, Components, Failure,
    Invalid, Node, NodeStatus, Operator, Outcome, Phase, Ranges, Record, Role, Secret, Settings, text,
};
use serde::de::DeserializeOwned;

use super::{self as api, field, fields, missing, optional, required};

impl From<Role> for api::Role {
    fn from(role: Role) -> Self {
        match role {
            Role::ControlPlane => Self::ControlPlane,
            Role::Worker => Self::Worker,
        }
    }
}

impl TryFrom<api::Role> for Role {
    type Error = Invalid;

    fn try_from(role: api::Role) -> Result<Self, Invalid> {
        match role {
            api::Role::ControlPlane => Ok(Self::ControlPlane),
            api::Role::Worker => Ok(Self::Worker),
            api::Role::Vpn | api::Role::Unspecified => Err(Invalid("the role must be worker or control plane".into())),
        }
    }
}

impl From<Change> for api::FieldChange {
    fn from(change: Change) -> Self {
        Self { field: change.field, before: change.old.unwrap_or_default(), after: change.new.unwrap_or_default() }
    }
}

impl From<api::FieldChange> for Change {
    fn from(change: api::FieldChange) -> Self {
        let [old, new] = [change.before, change.after].map(|value| Some(value).filter(|value| !value.is_empty()));
        Self { field: change.field, old, new }
    }
}

impl From<&Approval> for api::Approval {
    fn from(approval: &Approval) -> Self {
        Self { role: api::Role::from(approval.role).into(), signature: approval.signature.clone() }
    }
}

impl TryFrom<api::Approval> for Approval {
    type Error = Invalid;

    fn try_from(approval: api::Approval) -> Result<Self, Invalid> {
        Ok(Self { role: approval.role().try_into()?, signature: approval.signature })
    }
}

impl From<&ClusterSpec> for api::ClusterSpec {
    fn from(spec: &ClusterSpec) -> Self {
        let components = spec.kubernetes.components.iter();
        Self {
            name: spec.name.to_string(),
            endpoint: spec.endpoint.to_string(),
            api_server_sans: spec.api_server_sans.iter().map(ToString::to_string).collect(),
            mesh_range: spec.ranges.mesh.to_string(),
            pod_range: spec.ranges.pods.to_string(),
            service_range: spec.ranges.services.to_string(),
            conformance: spec.conformance,
            control_plane_namespaces: spec.control_plane_namespaces.iter().map(ToString::to_string).collect(),
            unlock: spec.unlock.as_str().into(),
            kubernetes_version: spec.kubernetes.version.clone(),
            components: components.map(|(name, digest)| (name.clone(), digest.to_string())).collect(),
            // Text and small numbers always make TOML.
            cloud: spec.cloud.as_ref().and_then(|cloud| toml::to_string(cloud).ok()).unwrap_or_default(),
            settings: serde_json::to_string(&spec.settings).unwrap_or_default(),
            traffic: serde_json::to_string(&spec.traffic).unwrap_or_default(),
            files: Some(api::SettingsFiles { contents: spec.settings.files.0.clone() }),
        }
    }
}

impl TryFrom<api::ClusterSpec> for ClusterSpec {
    type Error = Invalid;

    fn try_from(spec: api::ClusterSpec) -> Result<Self, Invalid> {
        let components = spec.components.into_iter().map(|(name, digest)| Ok((name, field("components", &digest)?)));
        let spec = Self {
            name: field("name", &spec.name)?,
            endpoint: field("endpoint", &spec.endpoint)?,
            api_server_sans: fields("api_server_sans", &spec.api_server_sans)?,
            conformance: spec.conformance,
            control_plane_namespaces: fields("control_plane_namespaces", &spec.control_plane_namespaces)?,
            unlock: field("unlock", &spec.unlock)?,
            ranges: Ranges {
                mesh: field("mesh_range", &spec.mesh_range)?,
                pods: field("pod_range", &spec.pod_range)?,
                services: field("service_range", &spec.service_range)?,
            },
            kubernetes: Components {
                version: field("kubernetes_version", &spec.kubernetes_version)?,
                components: components.collect::<Result<_, Invalid>>()?,
            },
            cloud: (!spec.cloud.is_empty()).then(|| text::parse_toml(spec.cloud.as_bytes())).transpose()?,
            settings: Settings {
                files: Files(spec.files.unwrap_or_default().contents),
                ..table("settings", &spec.settings)?
            },
            traffic: table("traffic", &spec.traffic)?,
        };
        spec.check()?;
        Ok(spec)
    }
}

fn table<T: DeserializeOwned + Default>(name: &str, json: &str) -> Result<T, Invalid> {
    if json.is_empty() {
        return Ok(T::default());
    }
    serde_json::from_str(json).map_err(|error| Invalid(format!("{name}: {}", text::one_line(&error.to_string()))))
}

impl From<NodeStatus> for api::NodeStatus {
    fn from(status: NodeStatus) -> Self {
        Self { external_address: status.address.to_string(), api_ready: status.api_ready }
    }
}

impl TryFrom<api::NodeStatus> for NodeStatus {
    type Error = Invalid;

    fn try_from(status: api::NodeStatus) -> Result<Self, Invalid> {
        Ok(Self { address: field("external_address", &status.external_address)?, api_ready: status.api_ready })
    }
}

impl From<&Record> for api::NodeRecord {
    fn from(record: &Record) -> Self {
        let (phase, deadline) = match record.phase {
            Phase::Joining { deadline } => (api::Phase::Joining, deadline),
            Phase::Member => (api::Phase::Member, 0),
            Phase::Leaving => (api::Phase::Leaving, 0),
            Phase::Restored => (api::Phase::Restored, 0),
        };
        Self {
            id: record.id.to_string(),
            name: record.name.to_string(),
            role: record.role().map_or(api::Role::Vpn, Into::into).into(),
            phase: phase.into(),
            deadline,
            healthy: record.healthy,
            wireguard_key: record.wireguard.to_string(),
            mesh_address: record.addresses.mesh.to_string(),
            pod_range: record.addresses.pods.to_string(),
            status: record.status().map(Into::into),
            boot_id: record.node.as_ref().and_then(|node| Some(node.boot?.to_string())).unwrap_or_default(),
            provider_id: record.provider_id().map(ToString::to_string).unwrap_or_default(),
            overdue: record.node.as_ref().is_some_and(|node| node.standing == AttestationStatus::Overdue),
            failure: record.failure().cloned().map(|Failure { reason, time, isolated, pardoned }| api::Failure {
                reason,
                time,
                isolated,
                pardoned,
            }),
            provenance: record.node.as_ref().map(|node| api::Provenance {
                machine: node.machine.to_string(),
                assurance: node.assurance.to_string(),
                image: node.image.clone(),
                components: node.components.to_string(),
            }),
        }
    }
}

impl TryFrom<api::NodeRecord> for Record {
    type Error = Invalid;

    fn try_from(record: api::NodeRecord) -> Result<Self, Invalid> {
        let phase = match record.phase() {
            api::Phase::Joining => Phase::Joining { deadline: record.deadline },
            api::Phase::Member => Phase::Member,
            api::Phase::Leaving => Phase::Leaving,
            api::Phase::Restored => Phase::Restored,
            api::Phase::Unspecified => return Err(missing("phase")),
        };
        let node = match (record.role(), record.provenance) {
            (api::Role::Vpn, _) => None,
            (_, None) => return Err(missing("provenance")),
            (role, Some(provenance)) => Some(Node {
                role: role.try_into()?,
                machine: field("machine", &provenance.machine)?,
                assurance: field("assurance", &provenance.assurance)?,
                image: provenance.image,
                components: field("components", &provenance.components)?,
                status: required("status", record.status)?,
                boot: optional("boot_id", &record.boot_id)?,
                provider_id: optional("provider_id", &record.provider_id)?,
                standing: match record.failure {
                    Some(api::Failure { reason, time, isolated, pardoned }) => {
                        AttestationStatus::Failed(Failure { reason, time, isolated, pardoned })
                    }
                    None if record.overdue => AttestationStatus::Overdue,
                    None => AttestationStatus::Good,
                },
            }),
        };
        Ok(Self {
            id: field("id", &record.id)?,
            name: field("name", &record.name)?,
            wireguard: field("wireguard_key", &record.wireguard_key)?,
            addresses: Addresses {
                mesh: field("mesh_address", &record.mesh_address)?,
                pods: field("pod_range", &record.pod_range)?,
            },
            phase,
            healthy: record.healthy,
            node,
        })
    }
}

impl From<&Attempt> for api::JoinAttempt {
    fn from(attempt: &Attempt) -> Self {
        let mut message = Self { address: attempt.address.to_string(), time: attempt.time, ..Self::default() };
        if let Some(applicant) = &attempt.applicant {
            message.node_id = applicant.id.to_string();
            message.name = applicant.name.to_string();
            message.machine = applicant.machine.to_string();
        }
        match &attempt.outcome {
            Outcome::Waiting => {}
            Outcome::Approved => message.approved = true,
            Outcome::Refused(reason) => message.refusal.clone_from(reason),
            Outcome::Removed => "it was removed while joining".clone_into(&mut message.refusal),
        }
        message
    }
}

impl From<&Operator> for api::Operator {
    fn from(Operator { id, name, level, expires, revoked }: &Operator) -> Self {
        Self {
            id: id.to_string(),
            name: name.to_string(),
            level: level.to_string(),
            expires: *expires,
            revoked: *revoked,
        }
    }
}

impl TryFrom<api::Operator> for Operator {
    type Error = Invalid;

    fn try_from(api::Operator { id, name, level, expires, revoked }: api::Operator) -> Result<Self, Invalid> {
        Ok(Self {
            id: field("id", &id)?,
            name: field("name", &name)?,
            level: field("level", &level)?,
            expires,
            revoked,
        })
    }
}

impl api::OperatorList {
    pub fn new(operators: &[Operator]) -> Self {
        Self { operators: operators.iter().map(Into::into).collect() }
    }

    pub fn check(self) -> Result<Vec<Operator>, Invalid> {
        self.operators.into_iter().map(Operator::try_from).collect()
    }
}

impl From<&Secret> for api::DiskKey {
    fn from(key: &Secret) -> Self {
        Self { secret: key.expose().to_vec(), revocations: 0 }
    }
}

impl TryFrom<api::DiskKey> for Secret {
    type Error = Invalid;

    fn try_from(key: api::DiskKey) -> Result<Self, Invalid> {
        zeroize::Zeroizing::new(key.secret).as_slice().try_into()
    }
}

impl api::ClusterSecrets {
    pub fn new(secrets: &ClusterSecrets, ca_certificate: Vec<u8>, policy: &Policy) -> Self {
        Self {
            master_secret: secrets.master.expose().to_vec(),
            measurement_salt: secrets.salt.0.to_vec(),
            ca_certificate,
            policy: policy.to_toml(),
            cloud_credential: String::new(),
        }
    }

    pub fn with_credential(self, credential: Option<&CloudCredential>) -> Self {
        Self { cloud_credential: credential.map(CloudCredential::expose).unwrap_or_default().to_owned(), ..self }
    }
}

impl api::NodeRecord {
    pub fn check_all(records: Vec<Self>) -> Result<Vec<Record>, Invalid> {
        records.into_iter().map(Record::try_from).collect()
    }
}
