//! The user's own Kubernetes and CoreDNS, from `--kubernetes-dir`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use cairn_model::text::quoted;
use cairn_model::{Components, Digest, Invalid};
use cairn_os::files;

use crate::overlay::{MAX_FILE_BYTES, Overlay};
use crate::programs::{COREDNS, KUBERNETES};
use crate::{elf, recipe};

/// In earlier ones, kubeadm's phase `kubelet-start` waits for the kubelet, which the agent starts only afterwards.
const OLDEST_MINOR: u32 = 33;

pub struct OwnKubernetes {
    pub components: Components,
    /// Until they are added.
    files: BTreeMap<&'static str, Vec<u8>>,
    /// Each library that the programs need, with one of them.
    libraries: BTreeMap<String, &'static str>,
}

impl OwnKubernetes {
    fn new(version: String, files: BTreeMap<&'static str, Vec<u8>>) -> Self {
        let components = files.iter().map(|(name, file)| (name.to_string(), Digest::of(file))).collect();
        Self { components: Components { version, components }, files, libraries: BTreeMap::new() }
    }

    /// The programs of a folder, each checked to be what its name says.
    pub fn read(folder: &Path) -> Result<Self, Invalid> {
        let (mut files, mut versions) = (BTreeMap::new(), BTreeMap::new());
        for name in KUBERNETES.into_iter().chain(folder.join(COREDNS).exists().then_some(COREDNS)) {
            let path = folder.join(name);
            let file = files::read(&path, MAX_FILE_BYTES)
                .map_err(|error| Invalid(format!("{error:#}; the folder must hold {}", KUBERNETES.join(", "))))?;
            let wrong = |cause| Invalid(format!("{} {cause}", path.display()));
            elf::libraries(&file).ok_or_else(|| wrong("is not an x86-64 Linux program".into()))?;
            if name != COREDNS {
                versions.entry(identify(name, &file).map_err(wrong)?).or_insert(name);
            }
            files.insert(name, file);
        }
        let found: Vec<_> = versions.iter().map(|(version, name)| format!("{name} is {version}")).collect();
        let (Some((version, _)), 1) = (versions.pop_first(), found.len()) else {
            let (folder, found) = (folder.display(), found.join(", "));
            return Err(Invalid(format!("the programs in {folder} must be of one release, but {found}")));
        };
        Ok(Self::new(version, files))
    }

    pub fn add_to(&mut self, overlay: &mut Overlay) {
        for (name, file) in std::mem::take(&mut self.files) {
            self.libraries.extend(elf::libraries(&file).into_iter().flatten().map(|library| (library, name)));
            overlay.put(&format!("usr/bin/{name}"), file, recipe::EXECUTABLE);
        }
    }

    pub fn check_libraries(&self, overlay: &Overlay) -> Result<(), Invalid> {
        let lacking = self.libraries.iter().find(|(name, _)| !overlay.has(&format!("usr/lib/x86_64-linux-gnu/{name}")));
        let Some((library, program)) = lacking else { return Ok(()) };
        Err(Invalid(format!("{program} needs {}, which the image lacks; add it with --files", quoted(library))))
    }
}

/// A program's version, read without running it. An error completes a sentence that begins with the file.
fn identify(name: &str, file: &[u8]) -> Result<String, String> {
    match elf::go_package(file) {
        Some(package) if package == format!("k8s.io/kubernetes/cmd/{name}") => {}
        Some(package) => return Err(format!("is not {name}, but was built from {}", quoted(&package))),
        None => return Err(format!("is not {name}: it has no Go build information")),
    }
    // Kubernetes' build has the linker set the version, and only such strings stand alone between NULs.
    let strings = file.split(|&byte| byte == 0).filter(|text| text.starts_with(b"v1.") && text.len() <= 64);
    let versions: BTreeSet<_> = strings.filter_map(|text| release(str::from_utf8(text).ok()?)).collect();
    match Vec::from_iter(versions)[..] {
        [(OLDEST_MINOR.., version)] => Ok(version.into()),
        [(_, version)] => Err(format!("is {version}, but Cairn needs v1.{OLDEST_MINOR} or later")),
        _ => Err("does not state one version; build it with Kubernetes' own `make`, which sets it".into()),
    }
}

/// The minor number with the text, if it is like `v1.34.3` or `v1.35.0-rc.1+ours`.
fn release(text: &str) -> Option<(u32, &str)> {
    let (minor, patch) = text.strip_prefix("v1.")?.split(['-', '+']).next()?.split_once('.')?;
    let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-+".contains(&byte));
    Some((minor.parse().ok()?, text)).filter(|_| plain && patch.parse::<u32>().is_ok())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn program(name: &str, version: &str) -> Vec<u8> {
        let information = format!("\u{18}path\tk8s.io/kubernetes/cmd/{name}\nmod\tk8s.io/kubernetes\t(devel)\n");
        elf::tests::file(&[(".go.buildinfo", &information), (".rodata", &format!("\0{version}\0v1.2.3 and more\0"))])
    }

    fn read(change: (&str, Vec<u8>)) -> Result<Components, String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, file) in KUBERNETES.map(|name| (name, program(name, "v1.33.4+ours"))).into_iter().chain([change]) {
            fs::write(folder.path().join(name), file).unwrap();
        }
        OwnKubernetes::read(folder.path()).map(|own| own.components).map_err(|error| error.0)
    }

    #[test]
    fn the_version_comes_from_the_programs_content() {
        let components = read(("v1.99.0", Vec::new())).unwrap();
        assert_eq!(components.version, "v1.33.4+ours");
        assert_eq!(components.components["kubelet"], Digest::of(program("kubelet", "v1.33.4+ours")));
    }

    #[test]
    fn a_program_whose_library_is_not_in_the_image_is_refused() {
        let files = KUBERNETES.into_iter().chain([COREDNS]).map(|name| (name, fs::read("/bin/sh").unwrap())).collect();
        let mut programs = OwnKubernetes::new("v1.33.4".into(), files);
        let mut overlay = Overlay::on("nowhere".into());
        programs.add_to(&mut overlay);
        assert!(programs.check_libraries(&overlay).unwrap_err().0.contains("needs \"libc.so.6\""));
    }

    #[test]
    fn a_program_that_is_not_what_its_name_says_is_refused() {
        for (file, cause) in [
            (program("kubectl", "v1.33.4+ours"), "built from \"k8s.io/kubernetes/cmd/kubectl\""),
            (program("kubelet", "v1.33.5"), "kubelet is v1.33.5"),
            (program("kubelet", "v1.32.13"), "needs v1.33"),
            (program("kubelet", "v1.33.4+\nCAIRN_ETCD_VERSION=1"), "does not state one version"),
            (program("kubelet", "v1.33.4\0v1.34.0"), "does not state one version"),
            (fs::read("/bin/sh").unwrap(), "no Go build information"),
            (b"#!/bin/sh".to_vec(), "not an x86-64"),
        ] {
            let error = read(("kubelet", file)).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
