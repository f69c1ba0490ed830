//! The container images that kubeadm expects, made of the programs in Cairn's root.

use std::fs;
use std::io::Read;
use std::path::Path;

use cairn_image::elf;
use cairn_image::oci::{self, Image};
use cairn_model::{Components, Role};

use crate::lab::read_text;

/// The baseline's `/etc/containerd/config.toml` names it too.
pub const PAUSE_IMAGE: &str = "registry.k8s.io/pause:3.10.1";
const COREFILE: &str = include_str!("../../../baseline/Corefile");
const LOADER: &str = "lib64/ld-linux-x86-64.so.2";
const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

pub struct Versions {
    pub kubernetes: String,
    pub etcd: String,
}

impl Versions {
    pub fn of(root: &Path) -> Self {
        let stated = read_text(&root.join("usr/lib/os-release"));
        let etcd = stated.lines().find_map(|line| line.strip_prefix("CAIRN_ETCD_VERSION=")).unwrap();
        Self { kubernetes: Components::from_os_release(&stated).unwrap().version, etcd: etcd.to_owned() }
    }
}

/// An archive of all that a node of this role runs, and no more.
pub fn archive(root: &Path, role: Role) -> Vec<u8> {
    let Versions { kubernetes, etcd } = Versions::of(root);
    let of_program = |name: &str, tag: &str| {
        let image = Image::new(&format!("registry.k8s.io/{name}:{tag}"), &[]).env("PATH=/usr/local/bin");
        with_program(image.folder("tmp", 0o1777), root, "usr/bin", name)
    };
    let mut proxy = with_program(of_program("kube-proxy", &kubernetes), root, "usr/sbin", "nft");
    // nft looks up the names of protocols.
    for path in ["etc/nsswitch.conf", "etc/protocols"] {
        proxy = proxy.file(path, fs::read(root.join(path)).unwrap(), 0o644);
    }
    let mut images = vec![Image::new(PAUSE_IMAGE, &["/pause", "-P"]).file("pause", pause(root), 0o755), proxy];
    if role == Role::ControlPlane {
        let parts = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"];
        images.extend(parts.map(|name| of_program(name, &kubernetes)));
        images.push(of_program("etcd", &format!("{etcd}-0")));
        let dns = Image::new("registry.k8s.io/coredns/coredns:local", &["/usr/local/bin/coredns"]);
        images.push(with_program(dns.file("Corefile", COREFILE, 0o644), root, "usr/bin", "coredns"));
    }
    oci::archive(&images).unwrap()
}

/// Adds a program of the root's `folder` to `/usr/local/bin`, with what it links to.
fn with_program(mut image: Image, root: &Path, folder: &str, name: &str) -> Image {
    let program = fs::read(root.join(folder).join(name)).unwrap();
    let mut needed = elf::libraries(&program).unwrap();
    while let Some(library) = needed.pop() {
        let path = format!("{LIBRARIES}/{library}");
        if !image.files.contains_key(&path) {
            let file = fs::read(root.join(&path)).unwrap();
            needed.extend(elf::libraries(&file).unwrap());
            image = image.file(&path, file, 0o755);
        }
    }
    // Kubernetes' programs ask for the loader even where they need no library.
    let loader = fs::read(root.join(LOADER)).unwrap();
    image.file(LOADER, loader, 0o755).file(&format!("usr/local/bin/{name}"), program, 0o755)
}

/// The root has this program only in a layer of its own images.
fn pause(root: &Path) -> Vec<u8> {
    let images = unpack(&fs::read(root.join("usr/share/cairn/images.tar")).unwrap());
    let mut in_layers = images.iter().flat_map(|(_, blob)| unpack(blob));
    in_layers.find(|(path, _)| path == "pause").unwrap().1
}

/// Nothing, if it is no tar archive.
fn unpack(archive: &[u8]) -> Vec<(String, Vec<u8>)> {
    let (mut archive, mut files) = (tar::Archive::new(archive), Vec::new());
    for mut entry in archive.entries().unwrap().map_while(Result::ok) {
        let mut content = Vec::new();
        entry.read_to_end(&mut content).unwrap();
        files.push((entry.path().unwrap().display().to_string(), content));
    }
    files
}
