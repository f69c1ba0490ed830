//! A pod on a worker, which sees the node's processes and serves a file on the pod network.

use std::fs;

use cairn_image::local::Node;
use cairn_image::oci;
use serde_json::{Value, json};

use super::baseline::{PAUSE_IMAGE, nodes};
use super::kubernetes::{self, PODS};
use crate::lab::{Finished, Lab, eventually, run};

const IMAGE: &str = "cairn.invalid/busybox:1";
const BUSYBOX: &str = "/bin/busybox";
const FILE_BYTES: u32 = 32 << 20;
const PORT: u16 = 8080;
/// The least that a transfer lasts.
const TRANSFER_SECONDS: u32 = 10;

pub struct Probe<'a> {
    lab: &'a Lab,
    node: Node,
    name: String,
    address: String,
}

impl<'a> Probe<'a> {
    pub fn on_cairn(lab: &'a Lab, node: Node) -> Self {
        let archive = lab.scratch.path().join("busybox.tar");
        let image = oci::Image::new(IMAGE, &[]).file(BUSYBOX, super::busybox(), 0o755);
        fs::write(&archive, oci::archive(&[image]).unwrap()).unwrap();
        run(lab.cairn(&["node", "load"]).arg(archive).arg(node.endpoint().to_string())).text();
        Self::start(lab, node, pod(&node, IMAGE))
    }

    pub fn on_baseline(lab: &'a Lab, node: Node) -> Self {
        let mut pod = pod(&node, PAUSE_IMAGE);
        let host_path = json!({ "path": "/usr/share/baseline/busybox", "type": "File" });
        pod["spec"]["volumes"] = json!([{ "name": "busybox", "hostPath": host_path }]);
        pod["spec"]["containers"][0]["volumeMounts"] = json!([{ "name": "busybox", "mountPath": BUSYBOX }]);
        Self::start(lab, node, pod)
    }

    fn start(lab: &'a Lab, node: Node, pod: Value) -> Self {
        let (name, manifest) =
            (pod["metadata"]["name"].as_str().unwrap().to_owned(), lab.scratch.path().join("pod.json"));
        fs::write(&manifest, pod.to_string()).unwrap();
        let apply = ["apply", "--server-side", "--validate=false", "--filename"];
        eventually(|| run(lab.kubectl(&apply).arg(&manifest)).result());
        let address = eventually(|| {
            let pod = kubernetes::get(lab, &format!("{PODS}/{name}"))?;
            let address = pod["status"]["podIP"].as_str().filter(|_| kubernetes::is_ready(&pod));
            address.map(str::to_owned).ok_or_else(|| format!("{name} is not Ready: {:#}", pod["status"]))
        });
        Self { lab, node, name, address }
    }

    /// The proportional set sizes of PID 1 and of the agent, in MiB.
    pub fn memory(&self) -> [f64; 2] {
        let script = "for pid in 1 $(pidof cairnd); do grep ^Pss: /proc/$pid/smaps_rollup || exit; done";
        let said = eventually(|| self.exec(script).result());
        let sizes: Vec<f64> = numbers(&said).into_iter().map(|kib| kib / 1024.0).collect();
        sizes.try_into().unwrap_or_else(|_| panic!("not the sizes of two processes:\n{said}"))
    }

    /// In Mbit/s, over one connection at a time.
    pub fn throughput_from(&self, server: &Self) -> f64 {
        let fetch = format!("wget -q -T 60 -O /dev/null http://{}:{PORT}/file", server.address);
        // Untimed, for the handshake and the server's page cache.
        eventually(|| self.exec(&fetch).result());
        let script = format!(
            "read start rest </proc/uptime; now=$start; count=0
             while [ $((${{now%.*}} - ${{start%.*}})) -le {TRANSFER_SECONDS} ]; do
                 {fetch} || exit; count=$((count + 1)); read now rest </proc/uptime
             done
             echo $count $start $now"
        );
        let said = self.exec(&script).text();
        let [count, start, end] = numbers(&said)[..] else { panic!("not a count and two times: {said}") };
        count * f64::from(FILE_BYTES) * 8.0 / 1e6 / (end - start)
    }

    /// On the baseline, joins the two nodes' pods with `wg` and `ip`.
    pub fn link_by_hand(&self, other: &Self) {
        let by_hand = |probe: &Self, arguments: &str| {
            probe.exec(&format!("nsenter -t1 -m -n -- /usr/local/bin/wireguard-by-hand {arguments}")).text()
        };
        let keys = [self, other].map(|probe| by_hand(probe, "link"));
        for (probe, peer, key) in [(self, other.node, &keys[1]), (other, self.node, &keys[0])] {
            by_hand(probe, &format!("peer {} {} {}", key.trim(), peer.address(), nodes::pods(&peer)));
        }
    }

    fn exec(&self, script: &str) -> Finished {
        run(&mut self.lab.kubectl(&["exec", "--namespace=kube-system", &self.name, "--", BUSYBOX, "sh", "-c", script]))
    }
}

fn pod(node: &Node, image: &str) -> Value {
    // The file is one hole, so no disk is read.
    let serve = format!(
        "{BUSYBOX} --install -s /bin && mkdir -p /www && truncate -s {FILE_BYTES} /www/file && \
         exec httpd -f -p {PORT} -h /www"
    );
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": format!("probe-{}", node.name()), "namespace": "kube-system" },
        "spec": {
            "nodeName": node.name(),
            "hostPID": true,
            "tolerations": [{ "operator": "Exists" }],
            "containers": [{
                "name": "probe",
                "image": image,
                "imagePullPolicy": "Never",
                "command": [BUSYBOX, "sh", "-c", serve],
                "env": [{ "name": "PATH", "value": "/bin" }],
                "securityContext": { "privileged": true },
            }],
        },
    })
}

fn numbers(text: &str) -> Vec<f64> {
    text.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}
