//! TLS 1.3 with Ed25519 and without resumption.
//!
//! A handshake always proves that the peer holds its certificate's key. Whose key that is gets decided
//! next, from evidence or from the chain, before any application data is sent or read.

use std::sync::{Arc, LazyLock};

use anyhow::Result;
use cairn_attest::{Binding, Purpose, Refusal, refuse};
use cairn_model::{PublicKey, SigningKey};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls13_signature};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, CipherSuite, ClientConfig, ConnectionCommon, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, ServerConfig, SignatureScheme,
};
use rustls_pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};

use super::trust::{self, Trust};
use super::{Chain, Via};

/// In every control plane's certificate, so that ordinary TLS clients have a name to verify.
pub const CONTROL_PLANE_NAME: &str = "control-plane.cairn.internal";
/// The label of the exporter value that evidence covers.
const EXPORTER_LABEL: &[u8] = b"EXPORTER-cairn-evidence";

#[expect(deprecated, reason = "ring has no post-quantum key exchange, and is the one provider in this build")]
pub static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = rustls::crypto::ring::default_provider();
    // ChaCha20 first: it is fast on any processor, and AES is slow on one without its instructions.
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_CHACHA20_POLY1305_SHA256);
    provider.into()
});

/// Whom the handshake lets through.
#[derive(Debug)]
pub(crate) enum Clients {
    Anyone,
    KeyHolders,
    Certified(Trust),
}

pub fn client_config(via: Via, own: Option<(&SigningKey, &Chain)>) -> Result<Arc<ClientConfig>> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(KeyHolder));
    let mut config = match own {
        Some((key, chain)) => builder.with_client_cert_resolver(signer(key, chain)?),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![via.alpn().to_vec()];
    config.resumption = rustls::client::Resumption::disabled();
    config.enable_sni = false;
    Ok(config.into())
}

pub(crate) fn server_config(via: Via, key: &SigningKey, chain: &Chain, clients: Clients) -> Result<Arc<ServerConfig>> {
    let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(clients))
        .with_cert_resolver(signer(key, chain)?);
    config.alpn_protocols = vec![via.alpn().to_vec()];
    config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config.into())
}

pub fn signer(key: &SigningKey, chain: &Chain) -> Result<Arc<SingleCertAndKey>> {
    let key = rustls::crypto::ring::sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(key.to_pkcs8().as_slice()))?;
    Ok(Arc::new(CertifiedKey::new(chain.0.clone(), key).into()))
}

pub fn binding<Side>(connection: &ConnectionCommon<Side>, purpose: Purpose) -> Result<Binding> {
    Ok(Binding { exporter: connection.export_keying_material([0; 32], EXPORTER_LABEL, None)?, purpose })
}

/// The key with which the peer signed the handshake.
pub fn peer_key<Side>(connection: &ConnectionCommon<Side>) -> Result<PublicKey, Refusal> {
    let Some([leaf, ..]) = connection.peer_certificates() else {
        refuse!(ProtocolViolation, "the peer showed no TLS key")
    };
    trust::key_of(leaf)
}

/// Checks the handshake's signature, and nothing about the signer.
#[derive(Debug)]
struct KeyHolder;

impl ServerCertVerifier for KeyHolder {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }
}

impl ClientCertVerifier for Clients {
    fn client_auth_mandatory(&self) -> bool {
        !matches!(self, Self::Anyone)
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer,
        cas: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        if let Self::Certified(trust) = self {
            trust.verify(&[std::slice::from_ref(leaf), cas].concat()).map_err(|refusal| {
                tracing::debug!("refused a client: {refusal}");
                CertificateError::ApplicationVerificationFailure
            })?;
        }
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        KeyHolder.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        KeyHolder.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        KeyHolder.supported_verify_schemes()
    }
}
