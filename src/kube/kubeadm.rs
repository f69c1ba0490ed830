//! kubeadm's configuration, and which of its phases run when.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use cairn_model::settings::{FEATURE_GATES, Membership};
use cairn_model::{ClusterSpec, Record, ports};
use cairn_os::files;
use serde_json::{Value, json};

use super::{BASE_IMAGE, Paths, api_server, client, containerd, emulation, kubelet, pki};

const API_VERSION: &str = "kubeadm.k8s.io/v1beta4";
const CONTROLLER_TLS: [&str; 2] = ["controllers.crt", "controllers.key"];

/// One run of kubeadm. The control plane starts in order, since parts that start together crash on each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Etcd,
    /// The API server's certificate, for the names that it now has.
    ServingCertificate,
    ApiServer,
    Controllers,
    /// A worker's only stage.
    Join,
    /// New certificates for a control plane's programs.
    Renew,
    /// Tells the cluster its new version. The static pods have it from the boot.
    Upgrade,
}

impl Stage {
    /// State disks hold markers with these names, so they never change.
    pub fn name(self) -> &'static str {
        match self {
            Self::Etcd => "kubeadm-Etcd",
            Self::ServingCertificate => "kubeadm-ServingCertificate",
            Self::ApiServer => "kubeadm-ApiServer",
            Self::Controllers => "kubeadm-Controllers",
            Self::Join => "kubeadm-Join",
            Self::Renew => "kubeadm-Renew",
            Self::Upgrade => "kubeadm-Upgrade",
        }
    }
}

/// The phases of `kubeadm init`, each with the stage that runs it.
///
/// Left out are all that serve bootstrap tokens, the checks that would pull images, and the add-ons.
const INIT_PHASES: [(&str, Option<Stage>); 20] = [
    ("preflight", None),
    ("certs", Some(Stage::Etcd)),
    ("kubeconfig/admin", Some(Stage::Etcd)),
    ("kubeconfig/super-admin", Some(Stage::Etcd)),
    ("kubeconfig/kubelet", None),
    ("kubeconfig/controller-manager", Some(Stage::Etcd)),
    ("kubeconfig/scheduler", Some(Stage::Etcd)),
    ("etcd", Some(Stage::Etcd)),
    ("control-plane/apiserver", Some(Stage::ApiServer)),
    ("control-plane/controller-manager", Some(Stage::Controllers)),
    ("control-plane/scheduler", Some(Stage::Controllers)),
    ("kubelet-start", Some(Stage::Etcd)),
    ("wait-control-plane", None),
    (UPLOAD_CONFIG, Some(Stage::Controllers)),
    ("upload-certs", None),
    (MARK_NODE, Some(Stage::Controllers)),
    ("bootstrap-token", None),
    ("kubelet-finalize", None),
    ("addon", None),
    ("show-join-command", None),
];
const UPLOAD_CONFIG: &str = "upload-config";
const MARK_NODE: &str = "mark-control-plane";

/// All that kubeadm is told about one node.
pub struct Setup<'a> {
    pub paths: &'a Paths,
    pub spec: &'a ClusterSpec,
    pub record: &'a Record,
    /// The image's, with its leading `v`.
    pub kubernetes_version: &'a str,
    pub etcd_version: &'a str,
    /// Whether this is the cluster's first node.
    pub founder: bool,
    /// Whether kubeadm has told the cluster of this control plane before. The owner may have changed that since.
    pub enrolled: bool,
    /// For a control plane that joins: etcd's `--initial-cluster`.
    pub etcd_members: Option<String>,
    /// Whether to use the settings of [`emulation`].
    pub emulated: bool,
}

impl Setup<'_> {
    /// Writes the files for `stage`, and returns kubeadm's arguments.
    pub fn prepare(&self, stage: Stage) -> Result<Vec<OsString>> {
        let skip = format!("--skip-phases={}", self.skipped(stage).join(","));
        let (command, documents): (&[&str], _) = match stage {
            // The whole command would ask for a token. This phase is all that a worker needs of it.
            Stage::Join => (&["join", "phase", "kubelet-start"], vec![self.join()]),
            // The other phases would pull images, serve bootstrap tokens, or write what each boot makes anew.
            Stage::Upgrade => (&["upgrade", "apply", "phase", "upload-config", "all"], vec![self.upgrade()]),
            Stage::ServingCertificate => (&["init", "phase", "certs", "apiserver"], self.prepare_init(stage)?),
            Stage::Renew => (&["certs", "renew", "all"], self.prepare_init(stage)?),
            Stage::Etcd | Stage::ApiServer | Stage::Controllers => (&["init", &skip], self.prepare_init(stage)?),
        };
        // JSON is YAML, and keeps every name a string.
        let text: Vec<String> = documents.iter().map(|document| format!("{document:#}\n")).collect();
        files::write(&self.paths.kubeadm_config(), text.join("---\n"), files::PUBLIC)?;
        Ok(command.iter().map(OsString::from).chain(["--config".into(), self.paths.kubeadm_config().into()]).collect())
    }

    /// Writes the files that a control plane's configuration names, and returns its documents.
    fn prepare_init(&self, stage: Stage) -> Result<Vec<Value>> {
        self.write_patches()?;
        api_server::write_oidc_ca(self.paths, &self.spec.settings)?;
        if stage == Stage::Controllers {
            self.write_controller_certificate()?;
        }
        if stage == Stage::ServingCertificate {
            // kubeadm keeps a certificate that it finds.
            files::remove(&self.paths.pki("apiserver.crt"))?;
            files::remove(&self.paths.pki("apiserver.key"))?;
        }
        let mut init = self.node("InitConfiguration");
        init["localAPIEndpoint"] =
            json!({ "advertiseAddress": self.record.addresses.mesh, "bindPort": ports::KUBERNETES_API });
        init["patches"] = json!({ "directory": self.paths.patches() });
        Ok(vec![init, self.cluster(), kubelet::configuration(self.paths, self.spec)])
    }

    /// All that the specification decides of the API server. It must start again if this changes.
    pub fn api_server_settings(&self) -> Value {
        self.cluster()["apiServer"].clone()
    }

    fn skipped(&self, stage: Stage) -> Vec<&'static str> {
        let done = |phase: &str| match phase {
            UPLOAD_CONFIG => self.enrolled || !self.founder,
            MARK_NODE => self.enrolled,
            _ => false,
        };
        let skipped = INIT_PHASES.iter().filter(|(phase, runs_in)| *runs_in != Some(stage) || done(phase));
        skipped.map(|(phase, _)| *phase).collect()
    }

    /// What the node's groups give it.
    pub fn membership(&self) -> Membership {
        self.record.role().map(|role| self.spec.settings.membership(&self.record.name, role)).unwrap_or_default()
    }

    fn node(&self, kind: &str) -> Value {
        json!({
            "apiVersion": API_VERSION,
            "kind": kind,
            "nodeRegistration": { "name": self.record.name, "criSocket": containerd::ENDPOINT },
            "timeouts": timeouts(),
        })
    }

    fn join(&self) -> Value {
        let mut join = self.node("JoinConfiguration");
        join["discovery"] = json!({ "file": { "kubeConfigPath": self.paths.kubelet_kubeconfig() } });
        join
    }

    fn upgrade(&self) -> Value {
        let apply = json!({ "kubernetesVersion": self.kubernetes_version });
        json!({ "apiVersion": API_VERSION, "kind": "UpgradeConfiguration", "apply": apply, "timeouts": timeouts() })
    }

    fn cluster(&self) -> Value {
        let spec = self.spec;
        let sans = spec.api_server_sans.iter().chain([&spec.endpoint.host]).map(ToString::to_string);
        let files = self.paths.control_plane();
        let read_only =
            |name, folder| json!({ "name": name, "hostPath": folder, "mountPath": folder, "readOnly": true });
        let shared = read_only("cairn", files.clone());
        let audit_log = json!({ "name": "audit", "hostPath": self.paths.audit(), "mountPath": self.paths.audit() });
        let [certificate, key] = CONTROLLER_TLS.map(|name| files.join(name).display().to_string());
        let mut common = vec![("profiling", "false"), ("tls-cert-file", &certificate), ("tls-private-key-file", &key)];
        // The registry allots pod ranges. Kubernetes would allot them a second time.
        let mut manager = vec![("allocate-node-cidrs", "false"), ("flex-volume-plugin-dir", kubelet::VOLUME_PLUGINS)];
        // With plain HTTP out of the way, etcd serves gRPC natively and not through Go's slower HTTP server.
        let http = format!("https://{}", client::loopback(ports::ETCD_HTTP));
        let mut etcd = vec![("listen-client-http-urls", http.as_str())];
        let mut api = api_server::flags(self.paths, self.spec);
        if self.emulated {
            common.extend(emulation::CONTROLLER_FLAGS);
            manager.extend(emulation::CONTROLLER_MANAGER_FLAGS);
            api.extend(emulation::API_SERVER_FLAGS.map(|(name, value)| (name, value.into())));
            etcd.extend(emulation::ETCD_FLAGS);
            etcd.push(emulation::etcd_progress_flag(self.etcd_version));
        }
        api_server::add_owners_flags(&mut api, self.paths, &spec.settings);
        // Most features need the controller manager or the scheduler too.
        common.extend(spec.settings.api_server_args.get(FEATURE_GATES).map(|gates| (FEATURE_GATES, gates.as_str())));
        manager.extend(spec.cloud.is_some().then_some(("cloud-provider", "external")));
        manager.extend(&common);
        if let Some(members) = self.etcd_members.as_deref() {
            etcd.extend([("initial-cluster", members), ("initial-cluster-state", "existing")]);
        }
        json!({
            "apiVersion": API_VERSION,
            "kind": "ClusterConfiguration",
            "clusterName": spec.name,
            "kubernetesVersion": self.kubernetes_version,
            "controlPlaneEndpoint": client::loopback(ports::API_BALANCER),
            "encryptionAlgorithm": "ECDSA-P256",
            "networking": { "serviceSubnet": spec.ranges.services, "podSubnet": spec.ranges.pods },
            "apiServer": {
                "certSANs": sans.chain([Ipv4Addr::LOCALHOST.to_string()]).collect::<Vec<_>>(),
                "extraArgs": extra_args(&api),
                "extraVolumes": [shared, read_only("kms", self.paths.kms()), audit_log],
            },
            "controllerManager": { "extraArgs": extra_args(&manager), "extraVolumes": [shared] },
            "scheduler": { "extraArgs": extra_args(&common), "extraVolumes": [shared] },
            // kubeadm picks etcd's flags by this tag.
            "etcd": { "local": { "imageTag": format!("{}-0", self.etcd_version), "extraArgs": extra_args(&etcd) } },
            "dns": { "disabled": true },
            "proxy": { "disabled": true },
        })
    }

    /// For their probes on loopback. Left alone, each would first search for an RSA key.
    fn write_controller_certificate(&self) -> Result<()> {
        let pair = pki::new_key()?;
        let made = rcgen::CertificateParams::new(["localhost".to_owned()])?.self_signed(&pair)?;
        let [certificate, key] = CONTROLLER_TLS.map(|name| self.paths.control_plane().join(name));
        files::write(&certificate, made.pem(), files::PUBLIC)?;
        files::write(&key, pair.serialize_pem(), files::SECRET)
    }

    /// They make each static pod run the host's program.
    fn write_patches(&self) -> Result<()> {
        for name in ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
            let mut container = if self.emulated { emulation::container(name) } else { json!({}) };
            container["name"] = name.into();
            container["image"] = BASE_IMAGE.into();
            container["imagePullPolicy"] = "Never".into();
            container["volumeMounts"] = json!([{ "name": "usr", "mountPath": "/usr", "readOnly": true }]);
            let usr = json!({ "name": "usr", "hostPath": { "path": "/usr", "type": "Directory" } });
            let mut patch = json!({ "spec": { "containers": [container], "volumes": [usr] } });
            // The two that have a kubeconfig read it only at their start, so a new one must make a new pod.
            let kubeconfig = std::fs::metadata(self.paths.kubeconfig(name.trim_start_matches("kube-")));
            if let Ok(kubeconfig) = kubeconfig {
                patch["metadata"] = json!({ "annotations": { "cairn.io/certified": kubeconfig.mtime().to_string() } });
            }
            let file = self.paths.patches().join(format!("{name}+strategic.json"));
            files::write(&file, patch.to_string(), files::PUBLIC)?;
        }
        Ok(())
    }
}

fn timeouts() -> Value {
    json!({ "kubernetesAPICall": "5m" })
}

fn extra_args(flags: &[(&str, impl AsRef<str>)]) -> Vec<Value> {
    flags.iter().map(|(name, value)| json!({ "name": name, "value": value.as_ref() })).collect()
}
