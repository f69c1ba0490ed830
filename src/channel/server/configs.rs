//! One TLS configuration for each protocol.

use std::sync::Arc;

use anyhow::Result;
use cairn_model::SigningKey;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerifier};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme};
use rustls_pki_types::{CertificateDer, UnixTime};

use crate::tls::{self, KeyHolder};
use crate::trust::Trust;
use crate::{Chain, Credentials, Via, certificates};

/// What a node serves once it has a certificate.
#[derive(Clone)]
pub struct Member {
    pub trust: Trust,
    pub mutual: Arc<ServerConfig>,
    pub join: Arc<ServerConfig>,
    pub renew: Arc<ServerConfig>,
}

/// Whom the handshake lets through.
#[derive(Debug)]
enum Clients {
    Anyone,
    KeyHolders,
    Certified(Trust),
}

impl Member {
    pub fn new(credentials: Credentials) -> Result<Self> {
        let (key, chain, trust) = (credentials.key(), credentials.chain(), credentials.trust());
        let mutual = config(Via::Mutual, key, chain, Clients::Certified(trust))?;
        let for_attesters = |via| config(via, key, chain, Clients::KeyHolders);
        Ok(Self { trust, mutual, join: for_attesters(Via::Join)?, renew: for_attesters(Via::Renew)? })
    }
}

pub fn attested(key: &SigningKey) -> Result<Arc<ServerConfig>> {
    config(Via::Attested, key, &certificates::self_signed(key)?, Clients::Anyone)
}

fn config(via: Via, key: &SigningKey, chain: &Chain, clients: Clients) -> Result<Arc<ServerConfig>> {
    let mut config = ServerConfig::builder_with_provider(tls::PROVIDER.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(clients))
        .with_cert_resolver(tls::signer(key, chain)?);
    config.alpn_protocols = vec![via.alpn().to_vec()];
    config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config.into())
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
