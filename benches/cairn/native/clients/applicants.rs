//! UnprovisionedNode machines that ask to join by themselves, each with its own keys, certificate and address.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use cairn_api as api;
use cairn_api::registry_client::RegistryClient;
use cairn_attest::Purpose;
use cairn_channel::exchange::{self, Decision, Reply, SMALL_FRAME, Stream};
use cairn_channel::{Chain, ClusterCa, Via, tls};
use cairn_model::{ClusterSecrets, NodeKeys, Role, Secret, SigningKey};
use futures::StreamExt;
use hyper_util::rt::TokioIo;
use rcgen::{Issuer, KeyPair};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::attester::{self, Booted, SoftwareTpm};
use super::{Crowd, DIALS_AT_ONCE};
use crate::native::plane::Plane;
use crate::native::{FULL_SIZE, fleet};
use crate::support::cluster::Candidate;
use crate::support::tpm::Boot;

const RETRIES: u64 = 5;
/// As an agent's first.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub struct Setup {
    count: usize,
    configuration: String,
    boot: Boot,
    /// PEM: the CA that the policy takes for ours.
    ca_certificate: String,
    ca_key: String,
    primes: Vec<Vec<u8>>,
}

/// So many more get their tickets. The answer is the number of tries that failed.
#[derive(Serialize, Deserialize)]
pub struct Join(pub usize);

pub struct Applicants {
    waiting: Vec<Applicant>,
}

struct Applicant {
    door: SocketAddr,
    key: SigningKey,
    chain: Chain,
    tpm: SoftwareTpm,
    booted: Arc<Booted>,
    request: api::JoinRequest,
}

impl Setup {
    pub fn new(plane: &Plane, count: usize) -> Self {
        let (lab, owner) = (&plane.lab, plane.lab.owner());
        let (key, cluster, address) = (owner.key.public(), owner.cluster(), plane.node.address);
        Self {
            count,
            configuration: format!(
                "owner_key = '{key}'\n[join]\ncluster_id = '{cluster}'\nendpoints = ['{address}']\n"
            ),
            boot: lab.image.boot(),
            ca_certificate: fs::read_to_string(lab.ek_ca.file("issuercert.pem")).unwrap(),
            ca_key: fs::read_to_string(lab.ek_ca.file("signkey.pem")).unwrap(),
            primes: attester::primes(count),
        }
    }
}

impl Crowd for Applicants {
    const NAME: &'static str = "applicants";
    type Setup = Setup;
    type Order = Join;

    async fn gather(setup: Setup) -> Self {
        let ca = Issuer::from_ca_cert_pem(&setup.ca_certificate, KeyPair::from_pem(&setup.ca_key).unwrap()).unwrap();
        // An attester's certificate only carries its key, so any issuer will do.
        let anyone = ClusterCa::certify(&SigningKey::random(), &ClusterSecrets::random(), 0).unwrap();
        let (booted, primes) = (Arc::new(Booted::new(&setup.boot, &setup.configuration)), &setup.primes);
        let pairs = (0..primes.len()).flat_map(|high| (0..high).map(move |low| (low, high)));
        let mut waiting = Vec::new();
        // Numbered after the fleet's workers, so that no address is shared.
        for (number, (low, high)) in (FULL_SIZE..).zip(pairs).take(setup.count) {
            let key = SigningKey::random();
            let keys = NodeKeys { identity: key.public(), wireguard: Secret::random().wireguard_key() };
            let chain = anyone.issue_node(&keys.identity, Role::Worker, Duration::from_secs(3600)).unwrap();
            let underlay = format!("{}/15", fleet::address(number, false));
            waiting.push(Applicant {
                door: fleet::door(number),
                key,
                chain: Chain::from_der(chain.to_der()[..1].to_vec()),
                tpm: SoftwareTpm::new(keys, [primes[low].as_slice(), primes[high].as_slice()], &ca),
                booted: booted.clone(),
                request: api::JoinRequest { underlay, ..Candidate::request(&format!("applicant-{number}")) },
            });
        }
        Self { waiting }
    }

    async fn obey(&mut self, Join(count): Join) -> Value {
        let next = futures::stream::iter(self.waiting.drain(..count));
        let joins = next.map(|applicant| tokio::spawn(applicant.join())).buffer_unordered(DIALS_AT_ONCE);
        let failures: Vec<u64> = joins.map(|joined| joined.unwrap()).collect().await;
        failures.iter().sum::<u64>().into()
    }
}

impl Applicant {
    /// Returns the number of tries that failed.
    async fn join(self) -> u64 {
        let mut failures = 0;
        while let Err(error) = self.ask().await {
            failures += 1;
            assert!(failures <= RETRIES, "{} cannot join: {error:#}", self.request.name);
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        failures
    }

    /// What `channel::dial_join` does, which takes only a device for its attester.
    async fn ask(&self) -> Result<()> {
        let tcp = TcpStream::connect(self.door).await?;
        tcp.set_nodelay(true)?;
        let connector = TlsConnector::from(tls::client_config(Via::Join, Some((&self.key, &self.chain)))?);
        let mut stream = connector.connect(self.door.ip().into(), tcp).await?;
        let binding = tls::binding(stream.get_ref().1, Purpose::Join)?;

        exchange::send(&mut stream, &self.tpm.hello).await?;
        let Decision::Challenge(challenge) = decision(&mut stream).await? else { bail!("there was no challenge") };
        let evidence = self.tpm.answer(&self.booted, binding, &challenge);
        exchange::send(&mut stream, &evidence).await?;
        let Decision::Accepted(()) = decision(&mut stream).await? else { bail!("there was a second challenge") };

        let mut stream = Some(TokioIo::new(stream));
        let only_once = tower::service_fn(move |_: http::Uri| {
            std::future::ready(stream.take().ok_or_else(|| io::Error::from(ErrorKind::NotConnected)))
        });
        let endpoint = tonic::transport::Endpoint::from_static("http://node.cairn.internal");
        let mut client = RegistryClient::new(endpoint.connect_with_connector(only_once).await?);
        client.join(self.request.clone()).await?.into_inner().ticket.map(drop).context("it waits for approval")
    }
}

async fn decision(stream: &mut impl Stream) -> Result<Decision> {
    match exchange::receive::<Reply>(stream, SMALL_FRAME).await?.decision.context("an empty frame")? {
        Decision::Refused(cause) => bail!("the evidence was refused: {cause}"),
        decision => Ok(decision),
    }
}
