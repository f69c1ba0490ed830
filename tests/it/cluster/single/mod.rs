//! All that one control plane and one worker can show.
//!
//! A test that shares its cluster leaves these two as healthy members, removes every other that it adds, and puts the
//! workspace's files back. It takes its own if it cannot, or if it depends on what has not happened there yet.

mod access;
mod admission;
mod clock;
mod commands;
mod images;
mod keys;
mod kube_audit;
mod kubeconfigs;
mod kubernetes;
mod lease;
mod operators;
mod reboot;
mod registry;
mod removal;
mod siege;
mod stopping;
mod verify;
mod volumes;

use crate::support::cluster::{Lab, Node, Pool};
use crate::support::strangers::allow_many_descriptors;
use crate::support::tpm::{EkCa, Image};

struct Cluster {
    first: Node,
    worker: Node,
    /// The policy knows its TPMs, but not as ours.
    vendor: EkCa,
    /// The policy does not let it be a control plane.
    worker_image: Image,
    lab: Lab,
}

static CLUSTERS: Pool<Cluster> = Pool::checked(Cluster::new, access::assert_nothing_logged_a_secret);

impl Cluster {
    fn new() -> Self {
        // Before the agents start, which inherit the limit.
        allow_many_descriptors();
        let (vendor, worker_image) = (EkCa::new(), Image::new("workers"));
        let lab = Lab::with(&format!("--vendor-ca {}", vendor.file("issuercert.pem").display()));
        lab.edit_policy(|policy| {
            policy.images.push(cairn_attest::AcceptedImage { control_plane: false, ..worker_image.accepted() });
        });
        lab.list_for_control_planes("default");
        let (first, worker) = (lab.founder("first"), lab.worker("worker"));
        // No controller manager runs to make it.
        lab.kubectl("create serviceaccount default", "").text();
        Self { first, worker, vendor, worker_image, lab }
    }
}
