//! Our client and server against peers made of bare TLS.

#![expect(deprecated, reason = "the short builders choose ring, the one provider in this build")]

use std::io;
use std::sync::Arc;

use cairn_channel::exchange::{self, Decision, Reply, SMALL_FRAME};
use cairn_channel::{
    Attest, CONTROL_PLANE_NAME, Chain, Credentials, Expect, Via, dial_attested, dial_join, dial_member,
};
use cairn_model::{Role, SigningKey};
use futures::FutureExt;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, Error, HandshakeKind, RootCertStore, ServerConfig, SignatureScheme};
use rustls_pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::certificates::{mint, naming, owner_root};
use super::fixture::{Serving, World, assert_refused, call, eventually};
use crate::support::strangers::{allow_many_descriptors, client_hello};

/// Shows `chain` and signs with `key`, whether or not they belong together.
fn signer(key: &SigningKey, chain: &Chain) -> Arc<SingleCertAndKey> {
    let key = rustls::crypto::ring::sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(key.to_pkcs8().to_vec())).unwrap();
    Arc::new(CertifiedKey::new(chain.to_der().into_iter().map(Into::into).collect(), key).into())
}

fn client(via: Via, signer: Option<Arc<SingleCertAndKey>>) -> ClientConfig {
    let builder = ClientConfig::builder().dangerous().with_custom_certificate_verifier(Arc::new(AnyServer));
    let mut config = match signer {
        Some(signer) => builder.with_client_cert_resolver(signer),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![via.alpn().to_vec()];
    config
}

async fn connect(serving: &Serving, config: impl Into<Arc<ClientConfig>>) -> io::Result<TlsStream<TcpStream>> {
    let tcp = TcpStream::connect(serving.endpoint.to_string()).await?;
    TlsConnector::from(config.into()).connect(CONTROL_PLANE_NAME.try_into().unwrap(), tcp).await
}

/// Whether the server goes on to speak after the handshake.
async fn is_served(serving: &Serving, config: ClientConfig) -> bool {
    async { connect(serving, config).await?.read_u8().await }.await.is_ok()
}

#[tokio::test]
async fn evidence_that_is_relayed_is_refused() {
    let world = World::new();
    let (node, other) = (world.node(), SigningKey::random());
    let serving = world.serve(&node);
    for (signing, shown, cause) in [
        (&other, &other, "the evidence is for another TLS key"),
        (&other, &node.key, "did not prove its TLS key"),
        (&node.key, &node.key, "the evidence was made for another connection"),
    ] {
        let signer = signer(signing, world.credentials(shown, Role::Worker).chain());
        let mut config = ServerConfig::builder().with_no_client_auth().with_cert_resolver(signer);
        config.alpn_protocols = vec![Via::Attested.alpn().to_vec()];
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = listener.local_addr().unwrap().into();
        let mut inner = connect(&serving, client(Via::Attested, None)).await.unwrap();
        tokio::spawn(async move {
            let mut outer = TlsAcceptor::from(Arc::new(config)).accept(listener.accept().await?.0).await?;
            tokio::io::copy_bidirectional(&mut outer, &mut inner).await
        });
        assert_refused(dial_attested(&endpoint, &world.policy, Some(&world.as_owner())).await, cause);
    }
}

#[tokio::test]
async fn mutual_tls_serves_only_a_valid_certificate_with_its_key() {
    let world = World::new();
    let (node, key) = (world.node(), SigningKey::random());
    let serving = world.serve_member(&node, Role::ControlPlane);
    let served = async |chain: &Chain| is_served(&serving, client(Via::Mutual, Some(signer(&key, chain)))).await;

    assert!(served(world.credentials(&key, Role::Worker).chain()).await);
    assert!(!is_served(&serving, client(Via::Mutual, None)).await);
    assert!(!served(world.as_owner().chain()).await);
    assert!(!served(&mint(&world, &key, &naming(world.cluster(), "owner"))).await);
    assert!(!served(world.sibling().credentials(&key, Role::Worker).chain()).await);

    let mut expired = naming(world.cluster(), &format!("worker/{}", key.public().node_id()));
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    let expired =
        Credentials::for_node(world.owner.public(), world.cluster(), key.clone(), mint(&world, &key, &expired));
    assert_refused(
        dial_member(&serving.endpoint, &expired.unwrap(), Expect::AnyNode).await,
        "not accept our certificate",
    );
}

#[tokio::test]
async fn an_ordinary_client_verifies_a_control_plane_and_cannot_resume() {
    let world = World::new();
    let node = world.node();
    let serving = world.serve_member(&node, Role::ControlPlane);
    let mut roots = RootCertStore::empty();
    roots.add(owner_root(&world.owner).der().clone()).unwrap();
    let signer = signer(&world.owner, world.as_owner().chain());
    let mut ordinary = ClientConfig::builder().with_root_certificates(roots).with_client_cert_resolver(signer);
    ordinary.alpn_protocols = vec![b"h2".to_vec()];
    for config in [ordinary, client(Via::Attested, None)].map(Arc::new) {
        for _ in 0..2 {
            let mut stream = connect(&serving, config.clone()).await.unwrap();
            stream.read_u8().await.unwrap();
            assert_eq!(stream.get_ref().1.handshake_kind(), Some(HandshakeKind::Full));
        }
    }
    assert!(
        !is_served(&serving, {
            let mut nameless = client(Via::Attested, None);
            nameless.alpn_protocols.clear();
            nameless
        })
        .await
    );
}

#[tokio::test]
async fn join_refuses_an_oversized_frame_and_http2_without_evidence() {
    let world = World::new();
    let node = world.node();
    let serving = world.serve_member(&node, Role::ControlPlane);
    for (bytes, cause) in
        [(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".as_slice(), "over the limit"), (b"\0\0\0\x01\xff", "malformed")]
    {
        let config = client(Via::Join, Some(signer(&world.owner, world.as_owner().chain())));
        let mut stream = connect(&serving, config).await.unwrap();
        stream.write_all(bytes).await.unwrap();
        let _ = stream.read_to_end(&mut Vec::new()).await;
        assert_refused(Err::<(), _>(serving.refusals.lock().unwrap().pop().unwrap()), cause);
    }
}

#[tokio::test]
async fn a_pause_closes_an_exchange_that_is_under_way() {
    let world = World::new();
    let node = world.node();
    let serving = world.serve(&node);
    let mut stream = connect(&serving, client(Via::Attested, None)).await.unwrap();
    let mut hello = vec![0; stream.read_u32().await.unwrap() as usize];
    stream.read_exact(&mut hello).await.unwrap();

    let _paused = serving.server.pause_attested(None).await;
    // This blocks the server's thread, so the connection must be gone already.
    let mut tcp = stream.into_inner().0.into_std().unwrap();
    tcp.set_nonblocking(false).unwrap();
    tcp.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
    assert_eq!(io::Read::read(&mut tcp, &mut [0]).unwrap(), 0);
}

#[tokio::test]
async fn idle_strangers_are_pushed_out_and_the_owner_gets_in() {
    allow_many_descriptors();
    let world = World::new();
    let node = world.node();
    let serving = world.serve_member(&node, Role::ControlPlane);
    let member = dial_member(&serving.endpoint, &world.as_owner(), Expect::AnyNode).await.unwrap();
    let mut idle = Vec::new();
    for _ in 0..2100 {
        idle.push(TcpStream::connect(serving.endpoint.to_string()).await.unwrap());
    }
    // At their address, it is turned away until they have had their time.
    eventually(async || dial_attested(&serving.endpoint, &world.policy, Some(&world.as_owner())).await.is_ok()).await;
    let open = || idle.iter().filter(|tcp| !matches!(tcp.try_read(&mut [0]), Ok(0))).count();
    eventually(async || open() < 2048).await;
    assert!(open() > 2000, "only {} are open", open());
    call(&member, "/").await.unwrap();
}

#[tokio::test]
async fn a_slowed_address_does_not_lock_the_owner_out() {
    allow_many_descriptors();
    let world = World::new();
    let node = world.node();
    let serving = world.serve(&node);
    // A pristine node refuses this protocol.
    let hello = client_hello(Via::Mutual);
    let greet = async || {
        let mut tcp = TcpStream::connect(serving.endpoint.to_string()).await.unwrap();
        tcp.write_all(&hello).await.unwrap();
        tcp
    };
    for _ in 0..40 {
        greet().await.read_to_end(&mut Vec::new()).await.ok();
    }
    // At 50 a second, these would outlast the time for a handshake.
    let mut queued = Vec::new();
    for _ in 0..1900 {
        queued.push(greet().await);
    }
    dial_attested(&serving.endpoint, &world.policy, Some(&world.as_owner())).await.unwrap();
}

#[tokio::test]
async fn unfinished_evidence_is_held_up_to_a_limit_and_a_join_still_passes() {
    const FRAME: u32 = 1 << 20;
    let world = World::new();
    let (control_plane, node) = (world.node(), world.node());
    let serving = world.serve_member(&control_plane, Role::ControlPlane);
    let signer = signer(&node.key, world.credentials(&node.key, Role::Worker).chain());
    let (mut held, almost_all) = (Vec::new(), vec![0; FRAME as usize - 1]);
    for _ in 0..40 {
        let mut stream = connect(&serving, client(Via::Join, Some(signer.clone()))).await.unwrap();
        exchange::send(&mut stream, &node.attester.hello()).await.unwrap();
        let reply: Reply = exchange::receive(&mut stream, SMALL_FRAME).await.unwrap();
        assert!(matches!(reply.decision, Some(Decision::Challenge(_))));
        stream.write_u32(FRAME).await.unwrap();
        stream.write_all(&almost_all).await.unwrap();
        stream.flush().await.unwrap();
        held.push(stream);
    }
    let is_closed = |stream: &mut TlsStream<TcpStream>| stream.read_u8().now_or_never().is_some();
    eventually(async || is_closed(&mut held[0])).await;
    assert!(!is_closed(&mut held[39]));
    dial_join(&serving.endpoint, &node.attester, world.owner.public(), world.cluster()).await.unwrap();
}

#[tokio::test]
async fn one_node_holds_a_limited_number_of_connections() {
    let world = World::new();
    let node = world.node();
    let serving = world.serve_member(&node, Role::ControlPlane);
    let worker = world.credentials(&SigningKey::random(), Role::Worker);
    let mut held = Vec::new();
    for _ in 0..70 {
        held.extend(dial_member(&serving.endpoint, &worker, Expect::AnyNode).await.ok());
    }
    assert_eq!(held.len(), 64);
}

#[tokio::test]
async fn a_strangers_connection_ends_by_itself() {
    let world = World::new();
    let node = world.node();
    let serving = world.serve(&node);
    let (owner, _) = dial_attested(&serving.endpoint, &world.policy, Some(&world.as_owner())).await.unwrap();
    let (stranger, _) = dial_attested(&serving.endpoint, &world.policy, None).await.unwrap();
    call(&stranger, "/").await.unwrap();
    let hanging = tokio::spawn(async move { call(&stranger, "/hang").await });
    eventually(async || hanging.is_finished()).await;
    call(&owner, "/").await.unwrap();
}

#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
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
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }
}
