//! Verifying a certificate chain against the owner's public key.

use std::time::Duration;

use cairn_attest::{Refusal, refusal, refuse};
use cairn_model::{ClusterId, PublicKey};
use ring::signature::{ED25519, UnparsedPublicKey};
use rustls_pki_types::{CertificateDer, TrustAnchor, UnixTime};
use webpki::{Cert, EndEntityCert, KeyUsage};

use super::certificates::{Kind, Principal, ROOT_NAME, Subject};

/// What comes before the key in an Ed25519 SubjectPublicKeyInfo (RFC 8410): its header, then its start.
pub const SPKI_HEADER: &[u8] = b"\x30\x2a";
pub const SPKI_PREFIX: &[u8] = b"\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
const COMMON_NAME_OID: &[u8] = b"\x06\x03\x55\x04\x03";

/// Whose certificates one end accepts.
#[derive(Clone, Copy, Debug)]
pub struct Trust {
    pub owner: PublicKey,
    /// `None` accepts any of the owner's clusters.
    pub cluster: Option<ClusterId>,
    /// The lowest that a CA may have.
    pub generation: u32,
    pub dates: Dates,
}

#[derive(Clone, Copy, Debug)]
pub enum Dates {
    Checked,
    /// For a node that has had no chance to learn the time.
    Ignored,
}

/// What a valid chain says.
#[derive(Clone, Copy, Debug)]
pub struct Certified {
    pub cluster: ClusterId,
    pub principal: Principal,
    pub key: PublicKey,
    /// Of its CA. The owner's has none, and counts as 0.
    pub generation: u32,
}

/// A cluster's CA, as the owner certified it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Authority {
    pub cluster: ClusterId,
    pub generation: u32,
    pub key: PublicKey,
}

impl Trust {
    pub fn verify(&self, chain: &[CertificateDer]) -> Result<Certified, Refusal> {
        let ([der] | [der, _]) = chain else {
            refuse!(MalformedEvidence, "the chain has {} certificates, not 1 or 2", chain.len())
        };
        let leaf = parse(der)?;
        let issuer = self.verify_path(&leaf, &chain[1..])?;
        let Subject { cluster, kind: Kind::Holder(principal) } = subject(&leaf)? else {
            refuse!(UntrustedCertificate, "the certificate is a CA's, and names no holder");
        };
        let generation = match (principal, issuer) {
            (Principal::Owner, None) => 0,
            (Principal::Owner, Some(_)) => {
                refuse!(UntrustedCertificate, "the certificate names the owner, but the owner key did not sign it")
            }
            (_, Some(Subject { cluster: of_ca, kind: Kind::Ca { generation } })) if of_ca == cluster => generation,
            (_, Some(Subject { cluster: of_ca, kind: Kind::Ca { .. } })) => {
                refuse!(
                    UntrustedCertificate,
                    "the certificate names cluster {cluster}, but its CA is that of cluster {of_ca}"
                )
            }
            _ => refuse!(UntrustedCertificate, "the certificate of {principal} was not issued by a cluster's CA"),
        };
        if let Some(ours) = self.cluster.filter(|ours| *ours != cluster) {
            refuse!(OtherCluster, "the certificate belongs to another cluster: {cluster}, not {ours}");
        }
        if issuer.is_some() && generation < self.generation {
            refuse!(
                OldGeneration,
                "the certificate is from before a restore: generation {generation}, not {}",
                self.generation
            );
        }
        let key = key_of(der)?;
        let other_holder = match principal {
            Principal::Node { id, .. } if id != key.node_id() => Some(format!("node {}", key.node_id())),
            // Or whoever once had the CA's key could pass for an operator that the registry lists.
            Principal::Operator { id } if id != key.operator_id() => Some(format!("operator {}", key.operator_id())),
            _ => None,
        };
        if let Some(holder) = other_holder {
            refuse!(UntrustedCertificate, "the certificate names {principal}, but its key belongs to {holder}");
        }
        Ok(Certified { cluster, principal, key, generation })
    }

    /// Returns the CA on the verified path, or `None` if the owner key signed the leaf.
    fn verify_path(&self, leaf: &EndEntityCert, cas: &[CertificateDer]) -> Result<Option<Subject>, Refusal> {
        let time = match self.dates {
            Dates::Checked => UnixTime::now(),
            // Every certificate is valid from the epoch on.
            Dates::Ignored => UnixTime::since_unix_epoch(Duration::ZERO),
        };
        let (algorithms, anchors) = ([webpki::ring::ED25519], [anchor(&self.owner)]);
        // Every kind may be a client. Which kinds may serve is decided from the URI.
        match leaf.verify_for_usage(&algorithms, &anchors, cas, time, KeyUsage::client_auth(), None, None) {
            Ok(path) => path.intermediate_certificates().next().map(subject).transpose(),
            Err(error @ webpki::Error::CertExpired { .. }) => refuse!(Expired, "the certificate has expired ({error})"),
            Err(error) => {
                refuse!(OtherOwner, "the certificate does not lead to the owner key {} ({error})", self.owner)
            }
        }
    }
}

/// Verifies a CA's certificate alone, which webpki does only as part of a path.
pub fn verify_authority(certificate: &[u8], owner: &PublicKey) -> Result<Authority, Refusal> {
    let der = CertificateDer::from(certificate);
    let (subject, key) = (subject(&*parse(&der)?)?, key_of(&der)?);
    let signed = x509_parser::parse_x509_certificate(certificate).is_ok_and(|(_, parsed)| {
        let (statement, signature) = (parsed.tbs_certificate.as_ref(), parsed.signature_value.as_ref());
        UnparsedPublicKey::new(&ED25519, owner.0).verify(statement, signature).is_ok()
    });
    match subject {
        _ if !signed => refuse!(OtherOwner, "the certificate does not lead to the owner key {owner}"),
        Subject { cluster, kind: Kind::Ca { generation } } => Ok(Authority { cluster, generation, key }),
        _ => refuse!(UntrustedCertificate, "the certificate is not that of a cluster's CA"),
    }
}

/// The key in a certificate, whoever signed it.
pub fn key_of(der: &CertificateDer) -> Result<PublicKey, Refusal> {
    let spki = parse(der)?.subject_public_key_info();
    let key = spki.strip_prefix(SPKI_HEADER).and_then(|rest| rest.strip_prefix(SPKI_PREFIX)?.try_into().ok());
    key.ok_or_else(|| refusal!(Unsupported, "the certificate's key is not an Ed25519 key"))
}

fn parse<'a>(der: &'a CertificateDer<'a>) -> Result<EndEntityCert<'a>, Refusal> {
    EndEntityCert::try_from(der).map_err(|error| refusal!(MalformedEvidence, "the certificate is malformed ({error})"))
}

fn subject(certificate: &Cert) -> Result<Subject, Refusal> {
    let mut uris = certificate.valid_uri_names();
    match (uris.next().and_then(Subject::from_uri), uris.next()) {
        (Some(subject), None) => Ok(subject),
        _ => refuse!(UntrustedCertificate, "the certificate does not name exactly one cluster and kind"),
    }
}

/// An anchor holds a name and a key, each without its outer DER header.
fn anchor(owner: &PublicKey) -> TrustAnchor<'static> {
    let (utf8_string, sequence, set) = (0x0c, 0x30, 0x31);
    let short = |tag: u8, content: &[u8]| [&[tag, content.len() as u8], content].concat();
    let common_name = short(sequence, &[COMMON_NAME_OID, &short(utf8_string, ROOT_NAME.as_bytes())].concat());
    TrustAnchor {
        subject: short(set, &common_name).into(),
        subject_public_key_info: [SPKI_PREFIX, &owner.0].concat().into(),
        name_constraints: None,
    }
}
