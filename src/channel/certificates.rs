//! Issuing certificates: owner key, then cluster CA, then nodes. This CA is not Kubernetes'.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_model::{ClusterId, ClusterSecrets, Invalid, NodeId, OperatorId, PublicKey, Role, Secret, SigningKey};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType, SubjectPublicKeyInfo,
};
use rustls_pki_types::CertificateDer;
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use super::tls::CONTROL_PLANE_NAME;
use super::trust::{Dates, SPKI_HEADER, SPKI_PREFIX, Trust, verify_authority};

pub(super) const ROOT_NAME: &str = "Cairn owner key";
const CA_NAME: &str = "Cairn cluster CA";
const URI_PREFIX: &str = "cairn://cluster/";

/// Whom a certificate names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Principal {
    Owner,
    Operator { id: OperatorId },
    Node { id: NodeId, role: Role },
}

/// DER certificates, the holder's first. The root is never among them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Chain(pub(super) Vec<CertificateDer<'static>>);

/// The cluster's CA, as every control plane holds it.
#[derive(Clone, Debug)]
pub struct ClusterCa {
    pub(super) key: SigningKey,
    pub(super) cluster: ClusterId,
    generation: u32,
    certificate: Vec<u8>,
}

/// What a certificate's URI says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Subject {
    pub cluster: ClusterId,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Each restore raises the generation.
    Ca {
        generation: u32,
    },
    Holder(Principal),
}

/// It certifies the owner key itself, so it is of no use to anyone else and need not expire.
pub(super) fn certify_owner(owner: &SigningKey, cluster: ClusterId) -> Result<Chain> {
    Ok(Chain::from_der(vec![sign(&leaf(cluster, Principal::Owner)?, &owner.public(), ROOT_NAME, owner)?]))
}

/// Carries a key through TLS. Evidence vouches for that key; the certificate says nothing.
pub(super) fn self_signed(key: &SigningKey) -> Result<Chain> {
    let name = "Cairn attester";
    Ok(Chain::from_der(vec![sign(&named(name), &key.public(), name, key)?]))
}

impl ClusterCa {
    /// Fails unless the owner certified exactly the key and cluster that `secrets` give.
    pub fn new(owner: PublicKey, secrets: &ClusterSecrets, certificate: Vec<u8>) -> Result<Self> {
        let refused =
            |cause| Invalid(format!("the CA certificate is not the owner's for this cluster's key and ID: {cause}"));
        let generation = verify_authority(&certificate, &owner).map_err(refused)?.generation;
        let ca = Self { key: secrets.ca_key_of(generation), cluster: secrets.cluster_id(), generation, certificate };
        // The surest test of a CA is whether peers would accept what it issues.
        let trial = ca.issue_node(&SigningKey::random().public(), Role::Worker, Duration::ZERO)?;
        let trust = Trust { owner, cluster: Some(ca.cluster), generation, dates: Dates::Ignored };
        trust.verify(&trial.0).map_err(refused)?;
        Ok(ca)
    }

    /// The owner's side of [`Self::new`]. Nodes that have seen this generation refuse all lower ones.
    pub fn certify(owner: &SigningKey, secrets: &ClusterSecrets, generation: u32) -> Result<Self> {
        let (key, cluster) = (secrets.ca_key_of(generation), secrets.cluster_id());
        let mut params = named(CA_NAME);
        // It may certify the nodes and operators of one cluster, and no further CA.
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.subject_alt_names = vec![Subject { cluster, kind: Kind::Ca { generation } }.uri()?];
        let certificate = sign(&params, &key.public(), ROOT_NAME, owner)?;
        Ok(Self { key, cluster, generation, certificate })
    }

    pub fn certificate(&self) -> &[u8] {
        &self.certificate
    }

    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn issue_node(&self, key: &PublicKey, role: Role, lifetime: Duration) -> Result<Chain> {
        let mut params = leaf(self.cluster, Principal::Node { id: key.node_id(), role })?;
        params.not_after = OffsetDateTime::now_utc().saturating_add(lifetime.try_into()?);
        if role == Role::ControlPlane {
            params.subject_alt_names.push(SanType::DnsName(CONTROL_PLANE_NAME.try_into()?));
        }
        Ok(Chain::from_der(vec![sign(&params, key, CA_NAME, &self.key)?, self.certificate.clone()]))
    }

    /// It counts only while the registry lists the key's ID. `expires` is in Unix seconds.
    pub fn issue_operator(&self, key: &PublicKey, expires: i64) -> Result<Chain> {
        let mut params = leaf(self.cluster, Principal::Operator { id: key.operator_id() })?;
        params.not_after = OffsetDateTime::from_unix_timestamp(expires)?;
        Ok(Chain::from_der(vec![sign(&params, key, CA_NAME, &self.key)?, self.certificate.clone()]))
    }
}

fn leaf(cluster: ClusterId, principal: Principal) -> Result<CertificateParams> {
    let mut params = named(&principal.to_string());
    params.subject_alt_names = vec![Subject { cluster, kind: Kind::Holder(principal) }.uri()?];
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    if matches!(principal, Principal::Node { .. }) {
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
    }
    Ok(params)
}

fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(Secret::random().expose()[..16].to_vec().into());
    // The host sets a node's clock, so a start date would protect nothing and only lock out slow clocks.
    params.not_before = OffsetDateTime::UNIX_EPOCH;
    params.not_after = rcgen::date_time_ymd(9999, 12, 31);
    params
}

fn sign(params: &CertificateParams, key: &PublicKey, issuer: &str, issuer_key: &SigningKey) -> Result<Vec<u8>> {
    let issuer = Issuer::new(named(issuer), KeyPair::try_from(issuer_key.to_pkcs8().as_slice())?);
    let key = SubjectPublicKeyInfo::from_der(&[SPKI_HEADER, SPKI_PREFIX, &key.0].concat())?;
    Ok(params.signed_by(&key, &issuer).context("cannot sign a certificate")?.der().to_vec())
}

impl Subject {
    fn uri(&self) -> Result<SanType> {
        let kind = match self.kind {
            Kind::Ca { generation } => format!("ca/{generation}"),
            Kind::Holder(Principal::Owner) => "owner".into(),
            Kind::Holder(Principal::Operator { id }) => format!("operator/{id}"),
            Kind::Holder(Principal::Node { id, role }) => format!("{role}/{id}"),
        };
        Ok(SanType::URI(format!("{URI_PREFIX}{}/{kind}", self.cluster).try_into()?))
    }

    pub fn from_uri(uri: &str) -> Option<Self> {
        let (cluster, kind) = uri.strip_prefix(URI_PREFIX)?.split_once('/')?;
        let kind = match (kind, kind.split_once('/')) {
            ("owner", _) => Kind::Holder(Principal::Owner),
            (_, Some(("operator", id))) => Kind::Holder(Principal::Operator { id: id.parse().ok()? }),
            (_, Some(("ca", generation))) => Kind::Ca { generation: generation.parse().ok()? },
            (_, Some((role, id))) => Kind::Holder(Principal::Node { id: id.parse().ok()?, role: role.parse().ok()? }),
            (_, None) => return None,
        };
        Some(Self { cluster: cluster.parse().ok()?, kind })
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Owner => f.write_str("the owner"),
            Self::Operator { id } => write!(f, "operator {id}"),
            Self::Node { id, role } => write!(f, "{role} {id}"),
        }
    }
}

impl Chain {
    /// Nothing is checked until the chain is used.
    pub fn from_der(certificates: Vec<Vec<u8>>) -> Self {
        Self(certificates.into_iter().map(CertificateDer::from).collect())
    }

    pub fn to_der(&self) -> Vec<Vec<u8>> {
        self.0.iter().map(|der| der.to_vec()).collect()
    }

    pub fn to_pem(&self) -> String {
        let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        self.0.iter().map(|der| pem::encode_config(&pem::Pem::new("CERTIFICATE", der.to_vec()), unix)).collect()
    }

    /// When the holder's certificate expires.
    pub fn expiry(&self) -> Option<OffsetDateTime> {
        let (_, leaf) = x509_parser::parse_x509_certificate(self.0.first()?).ok()?;
        Some(leaf.validity().not_after.to_datetime())
    }
}

impl From<Chain> for String {
    fn from(chain: Chain) -> Self {
        chain.to_pem()
    }
}

impl TryFrom<String> for Chain {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let blocks = pem::parse_many(text).map_err(|_| Invalid("a certificate chain must be PEM text".into()))?;
        Ok(Self::from_der(blocks.into_iter().map(pem::Pem::into_contents).collect()))
    }
}
