//! Debian's `docker-registry` on a host's loopback, under a CA of its own.

use std::fs::File;
use std::path::PathBuf;

use cairn_model::Digest;
use cairn_os::files;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::netns::{Host, Process, eventually};

pub const ADDRESS: &str = "127.0.0.1:5000";

pub struct ImageServer {
    pub ca: String,
    folder: TempDir,
}

impl ImageServer {
    pub fn new() -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "a registry's CA");
        let ca = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let (server, key) = (Self { ca: ca.pem(), folder: TempDir::new().unwrap() }, KeyPair::generate().unwrap());
        server.write(
            "tls.crt",
            &CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &ca).unwrap().pem(),
        );
        server.write("tls.key", &key.serialize_pem());
        server
    }

    /// `auth` is that section of its configuration.
    pub fn start(&self, host: &Host, auth: Value) -> Process {
        let mut configuration = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": self.path("") } },
            "http": { "addr": ADDRESS, "tls": { "certificate": self.path("tls.crt"), "key": self.path("tls.key") } },
        });
        if !auth.is_null() {
            configuration["auth"] = auth;
        }
        let mut command = host.command("docker-registry");
        command.arg("serve").arg(self.write("config.yml", &configuration.to_string()));
        let log = File::create(self.path("log")).unwrap();
        let process = Process::start(command.stdout(log.try_clone().unwrap()).stderr(log));
        eventually("the registry listens", || host.run("ss -Hltn").contains(ADDRESS));
        process
    }

    /// Points a tag at a new index of images, as a push would, and returns its digest.
    pub fn push(&self, repository: &str, tag: &str, content: &str) -> Digest {
        let image = json!({
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "digest": format!("sha256:{}", Digest::of(content)),
            "size": content.len(),
            "platform": { "os": "linux", "architecture": "amd64" },
        });
        let index =
            json!({ "schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": [image] });
        let digest = Digest::of(index.to_string());
        self.write(&format!("docker/registry/v2/blobs/sha256/{digest:.2}/{digest}/data"), &index.to_string());
        for link in [format!("revisions/sha256/{digest}"), format!("tags/{tag}/current")] {
            let path = format!("docker/registry/v2/repositories/{repository}/_manifests/{link}/link");
            self.write(&path, &format!("sha256:{digest}"));
        }
        digest
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: &str) -> PathBuf {
        files::write(&self.path(name), content, files::SECRET).unwrap();
        self.path(name)
    }
}
