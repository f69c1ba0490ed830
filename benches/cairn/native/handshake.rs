//! An attested connection, beside the work that no implementation could leave out.

use std::convert::Infallible;
use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cairn_attest::Hello;
use cairn_attest::tpm::{AttestationKey, EndorsementKey, Quote};
use cairn_channel::{self as channel, Attest, ClusterCa, Server, Via, tls};
use cairn_model::{Endpoint, Role, Secret, SigningKey};
use cairn_trust::Attester;
use rustls::ServerConfig;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tonic::body::Body;
use tss_esapi::Context;
use tss_esapi::constants::SessionType;
use tss_esapi::handles::{AuthHandle, KeyHandle, SessionHandle, TpmHandle};
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::interface_types::resource_handles::Hierarchy;
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{PcrSelectionList, PcrSlot, Public, SignatureScheme, SymmetricDefinition};
use tss_esapi::traits::{Marshall, UnMarshall};
use tss_esapi::utils::TpmsContext;
use x509_parser::parse_x509_certificate;

use super::{LIMIT, millis};
use crate::report::quantile;
use crate::support::cluster::Owner;
use crate::support::netns::Host;
use crate::support::tpm::{EkCa, Image, Swtpm};
use crate::{Report, runs};

/// A sample is the median of so many.
const CONNECTIONS: usize = 20;
const EK_HANDLE: u32 = 0x8101_0001;

pub fn run(report: &mut Report) {
    let measuring = || Runtime::new().unwrap().block_on(async { timeout(LIMIT, measure()).await });
    let (ours, baseline) = Host::unplugged().enter(measuring).expect("the handshakes did not end");
    // The first pair warms up.
    report.ratio("handshake_ratio", &ours[1..], &baseline[1..]);
    report.detail("handshake_ratio", json!({ "unit": "ms", "tpm": "swtpm" }));
}

async fn measure() -> (Vec<f64>, Vec<f64>) {
    let (owner, ca, image) = (Owner::random(), EkCa::new(), Image::new("v1"));
    let (swtpm, policy, credentials) = (Swtpm::booted(&ca, &image), ca.policy(&[&image]), owner.credentials());
    let hardware = swtpm.open();
    hardware.measure_configuration(format!("owner_key = '{}'\n", owner.key.public()).as_bytes()).unwrap();
    let attester = Attester::new(hardware, SigningKey::random(), Secret::random().wireguard_key());
    let mut bare = Bare::new(&swtpm, &ca, attester.hello());
    let (attested, plain) = (serve_attested(attester, &owner), serve_plain(&owner));
    let connector = TlsConnector::from(tls::client_config(Via::Mutual, None).unwrap());

    let (mut ours, mut baseline) = (Vec::new(), Vec::new());
    for _ in 0..=runs(15) {
        let (mut attested_times, mut bare_times) = (Vec::new(), Vec::new());
        for _ in 0..CONNECTIONS {
            let began = Instant::now();
            // As the owner, since the quotes for anyone else are spaced out on purpose.
            let connection = channel::dial_attested(&attested, &policy, Some(&credentials)).await.unwrap();
            attested_times.push(millis(began.elapsed()));
            drop(connection);

            let began = Instant::now();
            let tcp = TcpStream::connect(plain).await.unwrap();
            tcp.set_nodelay(true).unwrap();
            let _connection = connector.connect(plain.ip().into(), tcp).await.unwrap();
            bare.attest();
            bare_times.push(millis(began.elapsed()));
        }
        ours.push(quantile(&attested_times, 0.5));
        baseline.push(quantile(&bare_times, 0.5));
    }
    (ours, baseline)
}

fn serve_attested(attester: Attester, owner: &Owner) -> Endpoint {
    let server = Server::new(attester, owner.key.public()).unwrap();
    let listener = channel::listen(([127, 0, 0, 1], 0).into()).unwrap();
    let address = listener.local_addr().unwrap();
    let service =
        tower::service_fn(|_: http::Request<Body>| async { Ok::<_, Infallible>(http::Response::new(Body::empty())) });
    tokio::spawn(async move { server.serve(listener, service).await });
    address.into()
}

/// TLS 1.3 with the same kind of key, and no client certificate.
fn serve_plain(owner: &Owner) -> SocketAddr {
    let (key, ca) = (SigningKey::random(), ClusterCa::certify(&owner.key, &owner.secrets, 0).unwrap());
    let chain = ca.issue_node(&key.public(), Role::Worker, Duration::from_secs(3600)).unwrap();
    let mut config = ServerConfig::builder_with_provider(tls::PROVIDER.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(tls::signer(&key, &chain).unwrap());
    config.send_tls13_tickets = 0;
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let listener = channel::listen(([127, 0, 0, 1], 0).into()).unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((tcp, _)) = listener.accept().await {
            tcp.set_nodelay(true).unwrap();
            acceptor.accept(tcp).await.ok();
        }
    });
    address
}

/// The TPM's commands and the verifier's signature checks, with the TPM kept open and nothing in between.
struct Bare {
    context: Context,
    endorsement_handle: KeyHandle,
    endorsement_key: EndorsementKey,
    saved_key: TpmsContext,
    attestation_key: AttestationKey,
    certificate: Vec<u8>,
    issuer: Vec<u8>,
}

impl Bare {
    fn new(swtpm: &Swtpm, ca: &EkCa, hello: Hello) -> Self {
        let mut context = Context::new(swtpm.tcti().parse().unwrap()).unwrap();
        let template = Public::unmarshall(&hello.attestation_key).unwrap();
        let created = context.execute_with_session(Some(AuthSession::Password), |context| {
            context.create_primary(Hierarchy::Endorsement, template, None, None, None, None)
        });
        let created = created.unwrap();
        let saved_key = context.context_save(created.key_handle.into()).unwrap();
        context.flush_context(created.key_handle.into()).unwrap();
        let endorsement_handle = context.tr_from_tpm_public(TpmHandle::try_from(EK_HANDLE).unwrap()).unwrap().into();
        Self {
            context,
            endorsement_handle,
            endorsement_key: EndorsementKey::parse(&hello.endorsement_key).unwrap(),
            saved_key,
            attestation_key: AttestationKey::parse(&created.out_public.marshall().unwrap()).unwrap(),
            certificate: hello.certificates[0].clone(),
            issuer: pem::parse(fs::read_to_string(ca.file("issuercert.pem")).unwrap()).unwrap().contents().to_vec(),
        }
    }

    fn attest(&mut self) {
        let (_, certificate) = parse_x509_certificate(&self.certificate).unwrap();
        let (_, issuer) = parse_x509_certificate(&self.issuer).unwrap();
        certificate.verify_signature(Some(issuer.public_key())).unwrap();
        let secret = Secret::random();
        let challenge = self.endorsement_key.make_credential(&self.attestation_key, &secret).unwrap();
        let (context, endorsement_handle) = (&mut self.context, self.endorsement_handle);

        let key: KeyHandle = context.context_load(self.saved_key.clone()).unwrap().into();
        let (kind, cipher, hash) = (SessionType::Policy, SymmetricDefinition::Null, HashingAlgorithm::Sha256);
        let session = context.start_auth_session(None, None, None, kind, cipher, hash).unwrap().unwrap();
        let allowed = context.execute_with_session(Some(AuthSession::Password), |context| {
            let (nonce, command, reference) = Default::default();
            context.policy_secret(session.try_into().unwrap(), AuthHandle::Endorsement, nonce, command, reference, None)
        });
        allowed.unwrap();
        let opened = context.execute_with_sessions((Some(AuthSession::Password), Some(session), None), |context| {
            let (credential, seed) = (challenge.credential.as_slice(), challenge.seed.as_slice());
            context.activate_credential(key, endorsement_handle, credential.try_into()?, seed.try_into()?)
        });
        assert_eq!(opened.unwrap().value(), secret.expose());
        context.flush_context(SessionHandle::from(session).into()).unwrap();
        context.flush_context(key.into()).unwrap();

        let key: KeyHandle = context.context_load(self.saved_key.clone()).unwrap().into();
        for pcrs in [0..8, 8..16] {
            context.pcr_read(select(pcrs)).unwrap();
        }
        let quoted = context.execute_with_session(Some(AuthSession::Password), |context| {
            context.quote(key, secret.expose().to_vec().try_into()?, SignatureScheme::Null, select(0..16))
        });
        let (attest, signature) = quoted.unwrap();
        context.flush_context(key.into()).unwrap();
        Quote::verify(&self.attestation_key, &attest.marshall().unwrap(), &signature.marshall().unwrap()).unwrap();
    }
}

fn select(pcrs: std::ops::Range<u32>) -> PcrSelectionList {
    let slots: Vec<_> = pcrs.map(|index| PcrSlot::try_from(1_u32 << index).unwrap()).collect();
    PcrSelectionList::builder().with_selection(HashingAlgorithm::Sha256, &slots).build().unwrap()
}
