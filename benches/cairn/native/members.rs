//! A control plane with a large cluster connected: one change, rest, and the loss of another control plane.

use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use cairn_api as api;
use cairn_api::registry_client::RegistryClient;
use cairn_channel::{self as channel, Expect};
use cairn_kube::pki::{Pki, Subject};
use cairn_kube::{client, labels};
use cairn_model::ports;
use etcd_client::{Client, WatchOptions};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node as KubernetesNode;
use kube::api::{Api, ListParams, PostParams};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use tempfile::TempDir;
use tokio::time::timeout;

use super::clients::Clients;
use super::clients::etcd::{self, Watchers};
use super::clients::members::Order;
use super::plane::{POLL, Plane};
use super::{LIMIT, fleet, key, nodes, usage};
use crate::support::cluster::Node;
use crate::support::netns::{Host, within};
use crate::support::servers;
use crate::{Report, runs};

/// Three of them outlast a lease, and the silence that costs a node its health.
const IDLE_SPELL: Duration = Duration::from_secs(15);
const REGISTRATIONS_AT_ONCE: usize = 16;

pub fn watch(report: &mut Report) {
    let (count, plane) = (nodes(), Plane::found());

    eprintln!("connecting {count} watchers to an etcd of their own");
    let (host, folder, pki) = (Host::unplugged(), TempDir::new().unwrap(), Pki::generate().unwrap());
    // As on a node. Without it etcd serves gRPC through Go's slower HTTP server.
    let flags = [format!("--listen-client-http-urls=https://{}", client::loopback(ports::ETCD_HTTP))];
    let _etcd = servers::etcd(&host, folder.path(), &pki, "bare", Ipv4Addr::LOCALHOST, &flags);
    let own = pki.etcd.issue(&Subject::client("bench", "cairn")).unwrap();
    let (ca, certificate) = (pki.etcd.certificate().to_owned(), own.certificate.clone());
    let setup = etcd::Setup { ca, certificate, key: own.key.as_str().to_owned(), count };
    let mut watchers = Clients::<Watchers>::start(&host, &setup);

    let mut members = plane.members();
    plane.enrol(0..count);
    plane.connect(&mut members, count, None);

    let (mut ours, mut baseline) = (Vec::new(), Vec::new());
    for number in 0..=runs(15) {
        ours.push(members.ask(&Order::Move { number }).as_f64().unwrap());
        baseline.push(watchers.ask(&etcd::Move(number)).as_f64().unwrap());
    }
    members.ask(&Order::CheckUnbroken);
    // The first pair warms up.
    report.ratio(&key("watch_ratio"), &ours[1..], &baseline[1..]);
    report.detail(&key("watch_ratio"), json!({ "unit": "ms", "watchers": count }));
}

pub fn rest(report: &mut Report) {
    let (count, plane) = (nodes(), Plane::found());
    let mut members = plane.members();
    plane.enrol(0..count);
    eprintln!("registering {count} Nodes");
    plane.run(register(&plane.pki, count));
    plane.connect(&mut members, count, None);

    let (agent, per_minute) = (plane.node.agent_id(), 60.0 / IDLE_SPELL.as_secs_f64());
    let (mut pss, mut cpu, mut registry, mut all) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for _ in 0..runs(3) {
        eprintln!("resting for {IDLE_SPELL:?}");
        let (revision, cpu_before) = (plane.revision(), usage::cpu_millis(agent));
        registry.push(plane.run(count_writes(&plane.etcd)) as f64 * per_minute);
        all.push((plane.revision() - revision) as f64 * per_minute);
        cpu.push((usage::cpu_millis(agent) - cpu_before) / super::millis(IDLE_SPELL));
        pss.push(usage::pss_mib(agent));
    }
    members.ask(&Order::CheckUnbroken);
    report.samples(&key("registry_pss_mib"), &pss);
    report.samples(&key("registry_idle_cores"), &cpu);
    report.samples(&key("idle_registry_writes_per_minute"), &registry);
    report.samples(&key("idle_etcd_writes_per_minute"), &all);
}

/// Only the second control plane's agent dies, since an etcd of two needs both members.
pub fn reconnect(report: &mut Report) {
    let (count, plane) = (nodes(), Plane::found());
    let (second, survivor) = (plane.add_control_plane(), plane.node.agent_id());
    let mut members = plane.members();
    plane.enrol(0..count);

    let (mut seconds, mut peaks, mut details) = (Vec::new(), Vec::new(), Vec::new());
    for run in 0..runs(3) {
        if run > 0 {
            second.restart_agent();
        }
        await_registry(&plane, &second);
        plane.connect(&mut members, count, Some(second.address));
        usage::forget_peak(survivor);
        let began = Instant::now();
        kill(Pid::from_raw(second.agent_id().cast_signed()), Signal::SIGKILL).unwrap();
        details.push(members.ask(&Order::AwaitReturn));
        seconds.push(began.elapsed().as_secs_f64());
        peaks.push(usage::peak_mib(survivor));
        eprintln!("{count} members are back after {:.1?}", began.elapsed());
    }
    report.samples(&key("reconnect_seconds"), &seconds);
    report.samples(&key("reconnect_peak_mib"), &peaks);
    report.detail(&key("reconnect"), json!({ "members": count, "runs": details }));
}

/// Makes a Node for each worker, since the leader keeps a copy of them, and waits until it has labelled them all.
async fn register(pki: &Pki, count: usize) {
    let nodes = Api::<KubernetesNode>::all(client::local(pki).await.unwrap());
    let create = |number: usize| {
        let nodes = nodes.clone();
        async move {
            let mut node = KubernetesNode::default();
            node.metadata.name = Some(fleet::name(number));
            nodes.create(&PostParams::default(), &node).await.unwrap();
        }
    };
    futures::stream::iter(0..count).for_each_concurrent(REGISTRATIONS_AT_ONCE, create).await;
    let unlabelled = ListParams::default().labels(&format!("!{}", labels::ASSURANCE)).limit(1);
    while !nodes.list_metadata(&unlabelled).await.unwrap().items.is_empty() {
        tokio::time::sleep(POLL * 4).await;
    }
}

/// The changes to Cairn's keys during one [`IDLE_SPELL`].
async fn count_writes(etcd: &Client) -> usize {
    let mut client = etcd.watch_client();
    let mut stream = client.watch("/cairn/", Some(WatchOptions::new().with_prefix())).await.unwrap();
    let mut writes = 0;
    let counting = async {
        while let Some(response) = stream.message().await.unwrap() {
            writes += response.events().len();
        }
    };
    timeout(IDLE_SPELL, counting).await.expect_err("etcd ended the watch");
    writes
}

fn await_registry(plane: &Plane, node: &Node) {
    let (endpoint, credentials) = (node.endpoint(), plane.lab.owner().credentials());
    within(LIMIT, "the second control plane serves the registry", || {
        sleep(POLL);
        let watching = async {
            let channel = channel::dial_member(&endpoint, &credentials, Expect::ControlPlane).await?;
            let request = api::WatchRequest { kind: api::WatchKind::AllNodes.into(), ..Default::default() };
            RegistryClient::new(channel).watch(request).await?;
            anyhow::Ok(())
        };
        plane.run(watching).is_ok()
    });
}
