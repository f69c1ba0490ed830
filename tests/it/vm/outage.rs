//! What the host can do to two nodes: read, change and swap their disks, and cut their power.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use cairn_api as api;
use cairn_channel::ClusterCa;
use cairn_host::state_disk::VOLUME_OFFSET;
use cairn_host::state_disk::header::{self, Found};
use cairn_image::local::Node;
use cairn_model::{ClusterSecrets, Secret, SigningKey};
use nix::unistd::{Whence, lseek};
use prost::Message;
use serde_json::{Value, json};

use super::cluster::{TwoNodes, UP_TIME, pods};
use super::lab::{Running, eventually, read_text, run, within};

const MARKER: &str = "cairn-test-stored-8c1d47e09b3a52f6";
const MIB: u64 = 1 << 20;

#[test]
#[ignore = "boots two VMs several times"]
fn state_is_private_and_survives_power_cuts() {
    let nodes = TwoNodes::up();
    pods::deploy(&nodes);
    let write = format!("echo {MARKER} > /data/marker && sync");
    for pod in ["server", "client"] {
        nodes.exec(pod, &write).text();
    }
    nodes.keep_word("kept", MARKER);
    let before = places(&nodes);
    macro_rules! stage {
        ($($check:expr),* $(,)?) => {$( eprintln!("{}", stringify!($check)); $check; )*};
    }
    stage!(
        a_flipped_sector_is_an_error(&nodes),
        run(&mut nodes.lab.cairn(&["local", "stop"])).text(),
        no_disk_holds_the_marker(&nodes),
        all_return_by_tpm(&nodes),
        assert_all_is_kept(&nodes, &before),
        the_owner_recovers_where_the_seal_does_not_open(&nodes),
        a_worker_mounts_no_disk_but_its_own(&nodes),
        assert_all_is_kept(&nodes, &before),
        a_join_survives_a_power_cut(&nodes),
        a_control_plane_renews_its_certificates(&nodes),
    );
}

fn a_flipped_sector_is_an_error(nodes: &TwoNodes) {
    let disk = File::options().read(true).write(true).open(state_disk(nodes, &nodes.worker)).unwrap();
    let before = extents(&disk);
    // More than dm-integrity's journal holds, so that most of it has reached its place.
    let file = format!("/data/large-{}", cairn_registry::now());
    nodes.exec("client", &format!("dd if=/dev/zero of={file} bs=1M count=40 conv=fsync")).text();
    let read = || nodes.exec("client", &format!("set -o pipefail; dd if={file} bs=1M iflag=direct | md5sum"));
    let whole = read().text();

    let written_before = |offset: u64| before.iter().any(|extent| extent.contains(&offset));
    let mut new =
        extents(&disk).into_iter().flat_map(|extent| extent.step_by(MIB as usize)).filter(|at| !written_before(*at));
    let offset = new.nth(12).expect("the file is not on the disk");
    let flip = || {
        let mut byte = [0];
        disk.read_exact_at(&mut byte, offset).unwrap();
        disk.write_all_at(&[byte[0] ^ 1], offset).unwrap();
    };
    flip();
    // A read past the cache gets EILSEQ, the block layer's word for a failed check. Any other gets EIO.
    read().assert_fails(1, "Invalid or incomplete multibyte or wide character");
    flip();
    assert_eq!(read().text(), whole);
}

fn no_disk_holds_the_marker(nodes: &TwoNodes) {
    for node in [&nodes.control_plane, &nodes.worker] {
        let (disk, mut searched) = (File::open(state_disk(nodes, node)).unwrap(), 0);
        for extent in extents(&disk) {
            let mut bytes = vec![0; (extent.end - extent.start) as usize];
            disk.read_exact_at(&mut bytes, extent.start).unwrap();
            let text = String::from_utf8_lossy(&bytes);
            for plain in [MARKER, pods::MARKER, "PRIVATE KEY", "kube-system"] {
                assert!(!text.contains(plain), "the disk of {} holds {plain:?}", node.name());
            }
            searched += bytes.len() as u64;
        }
        assert!(searched > 40 * MIB, "{searched} bytes");
    }
}

fn all_return_by_tpm(nodes: &TwoNodes) {
    let up = Running::start(&mut nodes.lab.cairn(&["local", "up"])).finish(UP_TIME);
    eprintln!("{}", up.stderr);
    up.text();
    assert!(read_text(&nodes.lab.cluster().console(&nodes.worker)).contains("cairn: member"));
    assert!(!read_text(&nodes.lab.cluster().console(&nodes.control_plane)).contains("cairn: locked"));
    let logs = run(&mut nodes.lab.cairn(&["logs", &nodes.worker.name()])).json();
    assert!(logs["logs"]["kubelet"].is_string() && logs["logs"]["kubeadm"].is_null(), "{logs}");
}

/// Leaves the worker off.
fn the_owner_recovers_where_the_seal_does_not_open(nodes: &TwoNodes) {
    let TwoNodes { lab, control_plane, .. } = nodes;
    run(&mut lab.cairn(&["local", "stop"])).text();
    let configuration = lab.cluster().node_folder(control_plane).join("config.toml");
    fs::write(&configuration, read_text(&configuration) + "# It is measured byte for byte.\n").unwrap();
    run(&mut lab.cairn(&["local", "start", &control_plane.name()])).text();
    nodes.await_console(control_plane, "or for `cairn recover`");
    assert_eq!(run(&mut lab.cairn(&["recover"])).json()["nodes"][0]["unlocked"], true);
    nodes.await_console(control_plane, "cairn: member");
}

fn a_worker_mounts_no_disk_but_its_own(nodes: &TwoNodes) {
    let TwoNodes { lab, worker, .. } = nodes;
    let (disk, set_aside) = (state_disk(nodes, worker), lab.scratch.path().join("own.raw"));
    let (own, of_control_plane) = (stored_header(nodes, worker), stored_header(nodes, &nodes.control_plane));
    let machine = own.deed.clone().unwrap().machine;
    let stranger = ClusterCa::certify(&SigningKey::random(), &ClusterSecrets::random(), 0).unwrap();
    let node = SigningKey::random().public().node_id();
    let strangers = stranger.deed(&Secret::random(), node, worker.role, machine.parse().unwrap());
    // The host names the worker's machine in it, so that the worker asks for the control plane's key.
    let forged = api::Deed { machine, ..of_control_plane.deed.clone().unwrap() };

    fs::rename(&disk, &set_aside).unwrap();
    for (header, refusal) in [
        (api::DiskHeader { deed: Some(strangers), ..own.clone() }, "it is not of this owner's"),
        (
            api::DiskHeader { deed: Some(forged), hints: own.hints, ..of_control_plane },
            "is on another machine than this",
        ),
    ] {
        File::create(&disk).unwrap().set_len(fs::metadata(&set_aside).unwrap().len()).unwrap();
        header::write(&disk, &header.encode_to_vec()).unwrap();
        let written = fs::metadata(&disk).unwrap().modified().unwrap();
        run(&mut lab.cairn(&["local", "start", &worker.name()])).text();
        nodes.await_console(worker, refusal);
        run(&mut lab.cairn(&["local", "stop", &worker.name()])).text();
        assert!(!read_text(&lab.cluster().console(worker)).contains("joining"));
        assert_eq!(fs::metadata(&disk).unwrap().modified().unwrap(), written);
        assert!(extents(&File::open(&disk).unwrap()).iter().all(|extent| extent.end <= VOLUME_OFFSET));
    }
    fs::rename(&set_aside, &disk).unwrap();
    run(&mut lab.cairn(&["local", "start", &worker.name()])).text();
    nodes.await_console(worker, "cairn: member");
}

fn assert_all_is_kept(nodes: &TwoNodes, before: &Value) {
    for pod in ["server", "client"] {
        let kept = within(UP_TIME, || nodes.exec(pod, "cat /data/marker").result());
        assert_eq!(kept.trim(), MARKER);
    }
    assert_eq!(nodes.kept_word("kept"), MARKER);
    assert_eq!(&places(nodes), before);
    within(UP_TIME, || nodes.exec("client", "wget -q -T 10 -O - http://web").result());
}

fn a_join_survives_a_power_cut(nodes: &TwoNodes) {
    let (lab, name) = (&nodes.lab, nodes.worker.name());
    let reset = Running::start(&mut lab.cairn(&["node", "reset", &name, "--skip-drain"])).finish(UP_TIME);
    assert_eq!(reset.json()["state"], "pristine");

    let endpoint = nodes.worker.endpoint().to_string();
    let mut adding = Running::start(&mut lab.cairn(&["node", "add", &endpoint, "--wait", "900"]));
    let id = adding.until_it_says("The evidence of node ").split(' ').next().unwrap().to_owned();
    adding.until_it_says("running kubeadm join");
    run(&mut lab.cairn(&["local", "stop", &name])).text();
    run(&mut lab.cairn(&["local", "start", &name])).text();
    assert_eq!(adding.finish(UP_TIME).json()["node_id"], id);
    nodes.await_console(&nodes.worker, "cairn: rejoining");
    assert_eq!(run(&mut lab.cairn(&["node", "list"])).json()["nodes"].as_array().unwrap().len(), 2);
    let ready = ["wait", "--for=condition=Ready", "--timeout=30s", &format!("node/{name}")];
    eventually(|| run(&mut nodes.kubectl(&ready)).result());
    // The cut came just after the import of the images that every pod needs.
    let on_it = format!("--field-selector=spec.nodeName={name}");
    let running = ["wait", "--for=condition=Ready", "--timeout=30s", "--namespace=kube-system", "pods", &on_it];
    within(UP_TIME, || run(&mut nodes.kubectl(&running)).result());
}

/// It comes last, since the control plane's clock stays ahead.
fn a_control_plane_renews_its_certificates(nodes: &TwoNodes) {
    // kubeadm dates a certificate from the node's clock, so this machine will find the new one not yet valid.
    let at_any_date = |arguments: &[&str]| run(nodes.kubectl(&["--insecure-skip-tls-verify"]).args(arguments)).result();
    let holders = || {
        let holder = |name| {
            at_any_date(&["get", "--namespace=kube-system", "lease", name, "--output=jsonpath={.spec.holderIdentity}"])
        };
        Ok::<_, String>([holder("kube-scheduler")?, holder("kube-controller-manager")?])
    };
    let before = holders().unwrap();
    let in_five_months = cairn_registry::now() + 150 * 24 * 3600;
    // Under KVM the node would go back to the hypervisor's time. Elsewhere there is no such module to remove.
    let leap = format!("sh -c 'busybox rmmod ptp_kvm; date -s @{in_five_months}'");
    pods::run_privileged(nodes, "clock", &nodes.control_plane, &leap);
    within(UP_TIME, || {
        let logs = run(&mut nodes.lab.cairn(&["logs", &nodes.control_plane.name()])).result()?;
        let renewed =
            ["renewed the certificates", "for serving the Kubernetes API renewed", "for serving etcd renewed"];
        renewed.iter().find(|line| !logs.contains(**line)).map_or(Ok(()), |line| Err(format!("no {line:?}")))
    });
    // Each run of a program holds its lease under a new name.
    within(UP_TIME, || match holders()? {
        now if now[0] != before[0] && now[1] != before[1] => Ok(()),
        now => Err(format!("the leases are still held by {now:?}")),
    });
    run(&mut nodes.kubectl(&["get", "nodes"])).assert_fails(1, "not yet valid");
    eventually(|| at_any_date(&["exec", "server", "--", "cat", "/data/marker"]));
}

/// What must not change over a reboot.
fn places(nodes: &TwoNodes) -> Value {
    let members = run(&mut nodes.lab.cairn(&["node", "list"])).json();
    let fields = |node: &Value| json!([node["id"], node["name"], node["mesh_address"], node["pod_range"]]);
    let members: Vec<_> = members["nodes"].as_array().unwrap().iter().map(fields).collect();
    assert!(members.iter().all(|member| member.as_array().unwrap().iter().all(Value::is_string)), "{members:?}");
    let objects = nodes.get(&["nodes,pods"]);
    let objects = objects["items"].as_array().unwrap().iter().map(|object| &object["metadata"]["uid"]);
    json!([members, objects.collect::<Vec<_>>()])
}

fn state_disk(nodes: &TwoNodes, node: &Node) -> PathBuf {
    nodes.lab.cluster().node_folder(node).join("state.raw")
}

fn stored_header(nodes: &TwoNodes, node: &Node) -> api::DiskHeader {
    let Found::Header(bytes) = header::read(&state_disk(nodes, node)).unwrap() else { panic!("there is no header") };
    api::DiskHeader::decode(bytes.as_slice()).unwrap()
}

/// The parts of a sparse file that were ever written.
fn extents(file: &File) -> Vec<std::ops::Range<u64>> {
    let (mut extents, mut end) = (Vec::new(), 0);
    while let Ok(start) = lseek(file, end, Whence::SeekData) {
        end = lseek(file, start, Whence::SeekHole).unwrap();
        extents.push(start.cast_unsigned()..end.cast_unsigned());
    }
    extents
}
