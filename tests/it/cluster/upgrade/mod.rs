//! `cairn upgrade` on three control planes and a worker. The test is their firmware and their PID 1.

mod refusals;
mod rollout;
mod way_back;

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use cairn_api as api;
use cairn_api::upgrade_client::UpgradeClient;
use serde_json::Value;
use tonic::transport::Channel;

use crate::support::cluster::{DiskImage, Lab, Node, Ran, Running};
use crate::support::netns::eventually;

const REBOOT: &str = "the agent asks for Reboot";
const MEMBER: &str = "cairn: member";
/// For a command that restarts three API servers on a loaded machine.
const LIMIT: Duration = Duration::from_secs(400);

struct Cluster {
    /// In the order of their names, which is that of a rollout.
    planes: [Node; 3],
    worker: Node,
    old: DiskImage,
    new: DiskImage,
    /// The names of the nodes that have rebooted, in order.
    reboots: RefCell<Vec<String>>,
    spoil_trials: Cell<bool>,
    /// The ConfigMaps whose creation was acknowledged.
    written: RefCell<Vec<String>>,
    attempts: Cell<usize>,
    lab: Lab,
}

/// Each goes on from where the one before it ended, so they are one test.
type Stage = (&'static str, fn(&Cluster));

#[test]
fn three_control_planes_and_a_worker_are_upgraded_in_place() {
    let (cluster, began) = (Cluster::form(), Instant::now());
    let stages: [Stage; 9] = [
        ("a dry run", refusals::a_dry_run_and_a_wrong_version_change_nothing),
        ("a damaged stream", refusals::a_damaged_stream_is_never_booted),
        ("quorum", refusals::no_control_plane_reboots_while_etcd_cannot_spare_it),
        ("the rollout", rollout::it_waits_for_a_budget_resumes_and_keeps_quorum),
        ("a rollback", way_back::a_rollback_boots_the_other_slot),
        ("a false claim", way_back::a_workers_word_does_not_count_as_an_upgrade),
        ("a failed attestation", way_back::a_slot_that_fails_attestation_is_left),
        ("retiring", way_back::retiring_ends_the_way_back),
        ("a retired image", way_back::a_retired_image_gets_no_disk_key),
    ];
    for (name, stage) in stages {
        eprintln!("{:.0?}: {name}", began.elapsed());
        stage(&cluster);
    }
}

impl Cluster {
    fn form() -> Self {
        let lab = Lab::with("--unlock tpm");
        let (old, new) =
            (lab.disk_image("old", cairn_image::go::Release::default().kubernetes), lab.disk_image("new", "v1.37.99"));
        lab.edit_policy(|policy| policy.images = vec![old.accepted.clone()]);
        let planes = ["first", "second", "third"].map(|name| lab.pristine_from(name, &old));
        let worker = lab.pristine_from("worker", &old);
        lab.cairn(&format!("init {}", planes[0].address)).json();
        let joining = [(&planes[1], "control-plane"), (&planes[2], "control-plane"), (&worker, "worker")];
        for client in joining.map(|(node, role)| lab.start(&format!("node add {} --role {role}", node.address))) {
            client.finish().json();
        }
        Self {
            planes,
            worker,
            old,
            new,
            reboots: RefCell::default(),
            spoil_trials: Cell::new(false),
            written: RefCell::default(),
            attempts: Cell::new(0),
            lab,
        }
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.planes.iter().chain([&self.worker])
    }

    fn upgrade_line(&self) -> String {
        format!("upgrade {}", self.new.path.display())
    }

    /// Runs a command to its end, with the reboots that it causes.
    fn run(&self, line: &str) -> Ran {
        let mut client = self.lab.start(line);
        self.attend(&mut client, |client| client.has_ended());
        client.finish()
    }

    /// Writes all the while, and reboots the nodes that ask for it.
    #[track_caller]
    fn attend(&self, client: &mut Running, mut is_done: impl FnMut(&mut Running) -> bool) {
        let deadline = Instant::now() + LIMIT;
        loop {
            let has_ended = client.has_ended();
            if is_done(client) {
                return;
            }
            assert!(!has_ended && Instant::now() < deadline, "{}", client.stderr());
            self.nodes().filter(|node| node.log("console").contains(REBOOT)).for_each(|node| self.reboot(node));
            self.write(None);
            std::thread::sleep(Duration::from_millis(300));
        }
    }

    fn reboot(&self, node: &Node) {
        for other in self.nodes().filter(|other| other.name != node.name) {
            let console = other.log("console");
            assert!(console.contains(MEMBER) && !console.contains(REBOOT), "{} and {} are down", node.name, other.name);
        }
        node.power_off();
        eventually(&format!("etcd takes a write without {}", node.name), || self.write(Some(node)));
        self.lab.boot_from_disk(node, self.spoil_trials.get());
        self.reboots.borrow_mut().push(node.name.clone());
    }

    /// Through each control plane in turn that is up.
    fn write(&self, without: Option<&Node>) -> bool {
        let is_up =
            |node: &&Node| without.is_none_or(|off| off.name != node.name) && node.log("console").contains(MEMBER);
        let (up, attempt) = (self.planes.iter().filter(is_up).collect::<Vec<_>>(), self.attempts.get());
        self.attempts.set(attempt + 1);
        let name = format!("steady-{attempt}");
        let taken =
            self.kubectl(up[attempt % up.len()], &format!("create configmap {name} --request-timeout=3s")).succeeded();
        self.written.borrow_mut().extend(taken.then_some(name));
        taken
    }

    fn kubectl(&self, plane: &Node, line: &str) -> Ran {
        self.lab.kubectl(&format!("--server=https://{}:6443 --tls-server-name=127.0.0.1 {line}", plane.address), "")
    }

    fn kubernetes_node(&self, node: &Node) -> Value {
        self.kubectl(&self.planes[0], &format!("get node {} --output=json", node.name)).json()
    }

    fn client(&self, node: &Node) -> UpgradeClient<Channel> {
        UpgradeClient::new(self.lab.dial(node, &self.lab.owner().credentials()))
    }

    fn slots(&self, node: &Node) -> api::GetSlotsResponse {
        self.lab.run(self.client(node).get_slots(api::GetSlotsRequest {})).unwrap().into_inner()
    }

    /// By its own word, by the registry's and by Kubernetes'. It must also take pods.
    #[track_caller]
    fn assert_runs(&self, node: &Node, image: &DiskImage) {
        assert_eq!(self.slots(node).running, image.root_hash.to_string(), "{}", node.name);
        assert_eq!(self.lab.listed("nodes", &node.name)["image"], image.accepted.name);
        let found = self.kubernetes_node(node);
        let annotation = &found["metadata"]["annotations"]["cairn.io/kubernetes-components"];
        assert_eq!(*annotation, image.kubernetes.reference().to_string());
        assert!(found["spec"]["unschedulable"].is_null(), "{found}");
    }
}
