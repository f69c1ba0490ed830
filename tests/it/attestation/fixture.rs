//! An owner with a cluster, and nodes that serve one call which echoes its caller.

use std::convert::Infallible;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use cairn_attest::{AttestationResult, Binding, Evidence, Hello, Policy, Purpose, Refusal, Verifier};
use cairn_channel::{self as channel, Attest, Caller, ClusterCa, Credentials, Server};
use cairn_host::hardware::Hardware;
use cairn_host::tpm::Tpm;
use cairn_model::{ClusterId, ClusterSecrets, Endpoint, Identity, Role, Secret, SigningKey};
use cairn_trust::Attester;
use tonic::body::Body;
use tonic::transport::Channel;
use tower::ServiceExt;

use crate::support::tpm::{Boot, EkCa, Image, Swtpm};

pub const BINDING: Binding = Binding { exporter: [1; 32], purpose: Purpose::Attest };

pub const DAY: Duration = Duration::from_secs(86_400);

pub struct World {
    pub owner: SigningKey,
    pub secrets: ClusterSecrets,
    pub ek_ca: EkCa,
    pub image: Image,
    pub policy: Policy,
}

pub struct Node {
    pub key: SigningKey,
    pub hardware: Hardware,
    pub tpm: Tpm,
    pub attester: Attester,
    pub swtpm: Swtpm,
}

pub struct Serving {
    pub server: Server,
    pub endpoint: Endpoint,
    pub callers: Arc<Mutex<Vec<Caller>>>,
    pub refusals: Arc<Mutex<Vec<Refusal>>>,
}

impl World {
    pub fn new() -> Self {
        let (ek_ca, image) = (EkCa::new(), Image::new("v1"));
        let policy = ek_ca.policy(&[&image]);
        Self { owner: SigningKey::random(), secrets: ClusterSecrets::random(), ek_ca, image, policy }
    }

    pub fn cluster(&self) -> ClusterId {
        self.secrets.cluster_id()
    }

    pub fn configuration(&self) -> Vec<u8> {
        format!("owner_key = '{}'\n", self.owner.public()).into_bytes()
    }

    /// A pristine node.
    pub fn node(&self) -> Node {
        Node::on(Swtpm::booted(&self.ek_ca, &self.image), &self.configuration())
    }

    pub fn identity(&self, key: &SigningKey, role: Role) -> Identity {
        Identity { owner: self.owner.public().owner_id(), cluster: self.cluster(), node: key.public().node_id(), role }
    }

    pub fn as_owner(&self) -> Credentials {
        Credentials::for_owner(&self.owner, self.cluster(), 0).unwrap()
    }

    pub fn ca(&self) -> ClusterCa {
        let certificate = ClusterCa::certify(&self.owner, &self.secrets, 0).unwrap().certificate().to_vec();
        ClusterCa::new(self.owner.public(), &self.secrets, certificate).unwrap()
    }

    pub fn credentials(&self, key: &SigningKey, role: Role) -> Credentials {
        let chain = self.ca().issue_node(&key.public(), role, DAY).unwrap();
        Credentials::for_node(self.owner.public(), self.cluster(), key.clone(), chain).unwrap()
    }

    /// The same owner's second cluster.
    pub fn sibling(&self) -> Self {
        Self { owner: self.owner.clone(), ..Self::new() }
    }

    /// Serves on loopback. A call to `/hang` never returns.
    pub fn serve(&self, node: &Node) -> Serving {
        let server = Server::new(node.attester.clone(), self.owner.public()).unwrap();
        let listener = channel::listen(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        let callers = Arc::<Mutex<Vec<Caller>>>::default();
        let (serving, seen) = (server.clone(), callers.clone());
        let service = tower::service_fn(move |request: http::Request<Body>| {
            seen.lock().unwrap().push(request.extensions().get::<Caller>().unwrap().clone());
            async move {
                if request.uri().path() == "/hang" {
                    std::future::pending::<()>().await;
                }
                Ok::<_, Infallible>(http::Response::new(Body::empty()))
            }
        });
        tokio::spawn(async move { serving.serve(listener, service).await });
        Serving { server, endpoint: address.into(), callers, refusals: Arc::default() }
    }

    /// Makes the node a member that admits others, whatever its role.
    pub fn serve_member(&self, node: &Node, role: Role) -> Serving {
        node.hardware.measure_identity(self.identity(&node.key, role)).unwrap();
        let serving = self.serve(node);
        serving.server.set_credentials(self.credentials(&node.key, role));
        let refusals = serving.refusals.clone();
        let on_refusal = move |_, refusal: &Refusal| refusals.lock().unwrap().push(refusal.clone());
        let policy = Arc::new(self.policy.clone());
        serving.server.set_admission(Arc::new(move || policy.clone()), Arc::new(on_refusal));
        serving
    }
}

impl Node {
    pub fn on(swtpm: Swtpm, configuration: &[u8]) -> Self {
        let (hardware, key) = (swtpm.open(), SigningKey::random());
        hardware.measure_configuration(configuration).unwrap();
        let attester = Attester::new(hardware.clone(), key.clone(), Secret::random().wireguard_key());
        Self { key, tpm: hardware.tpm().unwrap().clone(), hardware, attester, swtpm }
    }

    /// The whole exchange, with no network.
    pub fn verify(&self, policy: &Policy) -> Result<AttestationResult, Refusal> {
        self.verify_changed(policy, |_| {}, |_| {})
    }

    /// The exchange, with either message changed on its way.
    pub fn verify_changed(
        &self,
        policy: &Policy,
        change_hello: impl FnOnce(&mut Hello),
        change_evidence: impl FnOnce(&mut Evidence),
    ) -> Result<AttestationResult, Refusal> {
        let mut hello = self.attester.hello();
        change_hello(&mut hello);
        let (verifier, challenge) = Verifier::challenge(policy, BINDING, self.key.public(), &hello, SystemTime::now())?;
        let mut evidence = self.attester.answer(BINDING, &challenge).unwrap();
        change_evidence(&mut evidence);
        Ok(verifier.verify(&evidence)?)
    }

    pub fn reboot(self, boot: &Boot, configuration: &[u8]) -> Self {
        self.swtpm.power_cycle(boot);
        Self::on(self.swtpm, configuration)
    }
}

impl Serving {
    /// Makes a call, and returns who the server took its sender for.
    pub async fn caller(&self, channel: &Channel) -> Caller {
        call(channel, "/").await.unwrap();
        self.callers.lock().unwrap().last().unwrap().clone()
    }
}

pub async fn call(channel: &Channel, path: &str) -> Result<(), tonic::transport::Error> {
    channel.clone().oneshot(http::Request::post(path).body(Body::empty()).unwrap()).await.map(drop)
}

pub async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    let polling = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(45), polling).await.expect("the condition never held");
}

#[track_caller]
pub fn assert_refused<T: Debug>(outcome: Result<T, impl Into<channel::Error>>, cause: &str) {
    let error: channel::Error = outcome.map_err(Into::into).expect_err(cause);
    let refusal = match &error {
        channel::Error::Refused(refusal) => Some(refusal),
        channel::Error::Local(error) => error.downcast_ref::<Refusal>(),
        channel::Error::Unreachable(_) => None,
    };
    assert!(refusal.is_some_and(|refusal| refusal.cause.contains(cause)), "{cause:?}: {error}");
}

#[track_caller]
pub fn assert_unreachable<T: Debug>(outcome: Result<T, channel::Error>) {
    let error = outcome.unwrap_err();
    assert!(matches!(error, channel::Error::Unreachable(_)), "{error}");
}
