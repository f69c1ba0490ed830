//! The Kubernetes and CoreDNS programs, from conda-forge or from the user.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_model::{Components, Digest, Invalid};
use cairn_os::files;

use super::overlay::{MAX_FILE_BYTES, Overlay};
use super::{elf, recipe};
use crate::cache;
use crate::pins::{self, Fetcher, Pin};

/// The version that `image.lock` pins.
pub const VERSION: &str = "v1.34.3";
/// The first with kubeadm's v1beta4 and with kube-proxy's nftables mode.
const OLDEST_MINOR: u32 = 31;

const PACKAGES: [&str; 4] = ["kubernetes-server", "kubernetes-node", "kubernetes-client", "coredns"];
const PROGRAMS: [&str; 6] =
    ["kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubeadm", "kubelet"];
pub(super) const COREDNS: &str = "coredns";
/// Beside the fetched programs, so that they are hashed once.
const COMPONENTS_FILE: &str = "components";

/// A cached folder with `kube-apiserver`, `kubectl`, `kubelet`, `coredns` and the rest.
pub fn fetch(progress: &dyn Fn(&str)) -> Result<PathBuf> {
    fetch_with(Fetcher { locked: false, progress })
}

fn fetch_with(fetcher: Fetcher) -> Result<PathBuf> {
    let wanted: Vec<_> = Pin::locked().into_iter().filter(|pin| PACKAGES.contains(&pin.name.as_str())).collect();
    let fill = |folder: &Path| {
        (fetcher.progress)(&format!("Fetching Kubernetes {VERSION} and CoreDNS from conda-forge (about 150 MB)"));
        let arguments: Vec<_> = [folder.as_os_str()].into_iter().chain(PACKAGES.map(AsRef::as_ref)).collect();
        fetcher.run("conda-fetch", &arguments).context("cannot fetch Kubernetes")?;
        let components = Own::read(folder)?.components;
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

/// The programs of a folder, each checked to be what its name says.
pub(super) struct Own {
    components: Components,
    files: BTreeMap<&'static str, Vec<u8>>,
}

impl Own {
    pub fn read(folder: &Path) -> Result<Self, Invalid> {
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
        let components = files.iter().map(|(name, file)| (name.to_string(), Digest::of(file))).collect();
        Ok(Self { components: Components { version, components }, files })
    }
}

/// A program's version, read without running it. An error completes a sentence that begins with the file.
fn identify(name: &str, file: &[u8]) -> Result<String, String> {
    match elf::go_package(file) {
        Some(package) if package == format!("k8s.io/kubernetes/cmd/{name}") => {}
        Some(package) => return Err(format!("is not {name}, but was built from {package:.80?}")),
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

/// What [`add`] put in the image.
pub(super) struct Programs {
    pub components: Components,
    /// conda-forge's, if any was used.
    pub packages: Vec<Pin>,
    /// Each library that the user's programs need, with one of them.
    libraries: BTreeMap<String, &'static str>,
}

impl Programs {
    pub fn check_libraries(&self, overlay: &Overlay) -> Result<(), Invalid> {
        let lacking = self.libraries.iter().find(|(name, _)| !overlay.has(&format!("usr/lib/x86_64-linux-gnu/{name}")));
        let Some((library, program)) = lacking else { return Ok(()) };
        Err(Invalid(format!("{program} needs {library:.80?}, which the image lacks; add it with --files")))
    }
}

/// Adds the user's programs, and conda-forge's for the rest.
pub(super) fn add(own: Option<Own>, overlay: &mut Overlay, fetcher: Fetcher) -> Result<Programs> {
    let (own, files) = own.map(|own| (own.components, own.files)).unzip();
    let files = files.unwrap_or_default();
    let wanted: Vec<_> = PROGRAMS.into_iter().chain([COREDNS]).filter(|name| !files.contains_key(name)).collect();
    let mut libraries = BTreeMap::new();
    for (name, file) in files {
        libraries.extend(elf::libraries(&file).into_iter().flatten().map(|library| (library, name)));
        overlay.put(&format!("usr/bin/{name}"), file, recipe::EXECUTABLE);
    }
    if let (Some(components), []) = (own.clone(), &wanted[..]) {
        return Ok(Programs { components, packages: Vec::new(), libraries });
    }

    let folder = fetch_with(fetcher)?;
    let fetched = Components::from_os_release(&fs::read_to_string(folder.join(COMPONENTS_FILE))?)?;
    let mut packages = Pin::of_folder(&folder)?;
    packages.retain(|pin| own.is_none() || pin.name == COREDNS);
    let mut components = own.unwrap_or_else(|| fetched.clone());
    for name in wanted {
        overlay.link(&format!("usr/bin/{name}"), folder.join(name));
        components.components.extend(fetched.components.get(name).map(|digest| (name.into(), *digest)));
    }
    Ok(Programs { components, packages, libraries })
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
        Own::read(folder.path()).map(|own| own.components).map_err(|error| error.0)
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
        let own = Own { components: read(("other", Vec::new())).unwrap(), files };
        let mut overlay = Overlay::on("nowhere".into());
        let programs = add(Some(own), &mut overlay, Fetcher { locked: true, progress: &|_| panic!() }).unwrap();
        assert!(programs.check_libraries(&overlay).unwrap_err().0.contains("needs \"libc.so.6\""));
    }

    #[test]
    fn a_program_that_is_not_what_its_name_says_is_refused() {
        for (file, cause) in [
            (program("kubectl", "v1.33.4+ours"), "built from \"k8s.io/kubernetes/cmd/kubectl\""),
            (program("kubelet", "v1.33.5"), "kubelet is v1.33.5"),
            (program("kubelet", "v1.30.0"), "needs v1.31"),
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
