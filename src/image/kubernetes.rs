//! The Kubernetes and CoreDNS programs, from conda-forge or from the user.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_model::text::quoted;
use cairn_model::{Components, Digest, Invalid};
use cairn_os::files;

use super::overlay::{MAX_FILE_BYTES, Overlay};
use super::{elf, recipe};
use crate::cache;
use crate::pins::{self, Fetcher, Pin};

/// The version that `image.lock` pins.
pub const VERSION: &str = "v1.34.3";
/// In earlier ones, kubeadm's phase `kubelet-start` waits for the kubelet, which the agent starts only afterwards.
const OLDEST_MINOR: u32 = 33;

const PACKAGES: [&str; 4] = ["kubernetes-server", "kubernetes-node", "kubernetes-client", "coredns"];
const PROGRAMS: [&str; 6] =
    ["kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubeadm", "kubelet"];
pub(super) const COREDNS: &str = "coredns";
/// Beside the fetched programs, so that they are hashed once.
const COMPONENTS_FILE: &str = "components";

/// A cached folder with `kube-apiserver`, `kubectl`, `kubelet`, `coredns` and the rest.
pub fn fetch(fetcher: Fetcher) -> Result<PathBuf> {
    let wanted: Vec<_> = Pin::locked().into_iter().filter(|pin| PACKAGES.contains(&pin.name.as_str())).collect();
    let fill = |folder: &Path| {
        (fetcher.progress)(&format!("Fetching Kubernetes {VERSION} and CoreDNS from conda-forge (about 150 MB)"));
        let arguments: Vec<_> = [folder.as_os_str()].into_iter().chain(PACKAGES.map(AsRef::as_ref)).collect();
        fetcher.run("conda-fetch", &arguments).context("cannot fetch Kubernetes")?;
        let components = Programs::read(Some(folder))?.components;
        for name in components.components.keys() {
            fs::set_permissions(folder.join(name), Permissions::from_mode(recipe::EXECUTABLE))?;
        }
        files::write(&folder.join(COMPONENTS_FILE), components.to_os_release(), files::PUBLIC)
    };
    let folder = cache::folder("kubernetes", format!("{wanted:?}"), fill)?;
    if fetcher.locked && !pins::departures(&Pin::of_folder(&folder)?).is_empty() {
        return cache::folder("kubernetes", format!("{wanted:?} and no others"), fill);
    }
    Ok(folder)
}

/// The programs for an image: the user's, and conda-forge's for the rest.
pub(super) struct Programs {
    pub components: Components,
    /// conda-forge's, if any was used.
    pub packages: Vec<Pin>,
    /// The user's, until they are added.
    files: BTreeMap<&'static str, Vec<u8>>,
    /// Each library that the user's programs need, with one of them.
    libraries: BTreeMap<String, &'static str>,
}

impl Programs {
    fn new(version: String, files: BTreeMap<&'static str, Vec<u8>>) -> Self {
        let components = files.iter().map(|(name, file)| (name.to_string(), Digest::of(file))).collect();
        Self { components: Components { version, components }, packages: Vec::new(), files, libraries: BTreeMap::new() }
    }

    /// The programs of a folder, each checked to be what its name says. With no folder there are none yet.
    pub fn read(folder: Option<&Path>) -> Result<Self, Invalid> {
        let Some(folder) = folder else { return Ok(Self::new(String::new(), BTreeMap::new())) };
        let (mut files, mut versions) = (BTreeMap::new(), BTreeMap::new());
        for name in PROGRAMS.into_iter().chain(folder.join(COREDNS).exists().then_some(COREDNS)) {
            let path = folder.join(name);
            let file = files::read(&path, MAX_FILE_BYTES)
                .map_err(|error| Invalid(format!("{error:#}; the folder must hold {}", PROGRAMS.join(", "))))?;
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

    /// Adds the user's programs, and fetches the rest.
    pub fn add_to(&mut self, overlay: &mut Overlay, fetcher: Fetcher) -> Result<()> {
        let has_own = !self.files.is_empty();
        let has_all = self.files.contains_key(COREDNS);
        for (name, file) in std::mem::take(&mut self.files) {
            self.libraries.extend(elf::libraries(&file).into_iter().flatten().map(|library| (library, name)));
            overlay.put(&format!("usr/bin/{name}"), file, recipe::EXECUTABLE);
        }
        if has_all {
            return Ok(());
        }

        let folder = fetch(fetcher)?;
        let fetched = Components::from_os_release(&fs::read_to_string(folder.join(COMPONENTS_FILE))?)?;
        self.packages = Pin::of_folder(&folder)?;
        overlay.link(&format!("usr/bin/{COREDNS}"), folder.join(COREDNS));
        if has_own {
            self.packages.retain(|pin| pin.name == COREDNS);
            self.components.components.extend(fetched.components.into_iter().filter(|(name, _)| name == COREDNS));
        } else {
            PROGRAMS.iter().for_each(|name| overlay.link(&format!("usr/bin/{name}"), folder.join(name)));
            self.components = fetched;
        }
        Ok(())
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
    use super::*;

    fn program(name: &str, version: &str) -> Vec<u8> {
        let information = format!("\u{18}path\tk8s.io/kubernetes/cmd/{name}\nmod\tk8s.io/kubernetes\t(devel)\n");
        elf::tests::file(&[(".go.buildinfo", &information), (".rodata", &format!("\0{version}\0v1.2.3 and more\0"))])
    }

    fn read(change: (&str, Vec<u8>)) -> Result<Components, String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, file) in PROGRAMS.map(|name| (name, program(name, "v1.33.4+ours"))).into_iter().chain([change]) {
            fs::write(folder.path().join(name), file).unwrap();
        }
        Programs::read(Some(folder.path())).map(|own| own.components).map_err(|error| error.0)
    }

    #[test]
    fn the_version_is_the_pinned_one() {
        let pinned = Pin::locked().into_iter().filter(|pin| PACKAGES[..3].contains(&pin.name.as_str()));
        assert_eq!(pinned.map(|pin| format!("v{}", pin.version)).collect::<Vec<_>>(), [VERSION; 3]);
    }

    #[test]
    fn the_version_comes_from_the_programs_content() {
        let components = read(("v1.99.0", Vec::new())).unwrap();
        assert_eq!(components.version, "v1.33.4+ours");
        assert_eq!(components.components["kubelet"], Digest::of(program("kubelet", "v1.33.4+ours")));
    }

    #[test]
    fn a_program_whose_library_is_not_in_the_image_is_refused() {
        let files = PROGRAMS.into_iter().chain([COREDNS]).map(|name| (name, fs::read("/bin/sh").unwrap())).collect();
        let mut programs = Programs::new(VERSION.into(), files);
        let mut overlay = Overlay::on("nowhere".into());
        programs.add_to(&mut overlay, Fetcher { locked: true, progress: &|_| panic!() }).unwrap();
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
