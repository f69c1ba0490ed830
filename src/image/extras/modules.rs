//! Kernel modules that a node loads at boot.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use cairn_model::text::quoted;
use cairn_model::{Digest, Invalid};
use cairn_os::files;

use super::Reader;
use crate::overlay::Overlay;
use crate::sbom::Sbom;
use crate::{base, elf};

/// PID 1 reads it.
const LIST: &str = "usr/share/cairn/modules";

pub(super) struct Module {
    name: String,
    /// Absent if it is the kernel's.
    file: Option<Vec<u8>>,
}

impl Module {
    pub fn read(word: &str, reader: &mut Reader) -> Result<Self> {
        let file = word.contains(['/', '.']).then(|| reader.read(Path::new(word))).transpose()?;
        let name = file.as_ref().map_or(Some(word), |file| field(file, "name"));
        let name = name.ok_or_else(|| Invalid(format!("{word} is not an uncompressed x86-64 kernel module")))?;
        let name = name.replace('-', "_");
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        ensure!(is_plain && !name.is_empty(), Invalid(format!("{} is not the name of a kernel module", quoted(&name))));
        Ok(Self { name, file })
    }
}

fn field<'a>(module: &'a [u8], key: &str) -> Option<&'a str> {
    let mut fields = elf::section(module, ".modinfo")?.split(|&byte| byte == 0);
    fields.find_map(|field| str::from_utf8(field).ok()?.strip_prefix(key)?.strip_prefix('='))
}

pub(super) fn add(modules: Vec<Module>, root: &Path, overlay: &mut Overlay, sbom: &mut Sbom) -> Result<()> {
    if modules.is_empty() {
        return Ok(());
    }
    let (kernel, paths) = base::kernel_modules(root)?;
    let name = |path: &str| Some(path.rsplit('/').next()?.split('.').next()?.replace('-', "_"));
    let mut known: BTreeSet<String> = paths.lines().filter_map(name).collect();
    for Module { name, .. } in modules.iter().filter(|module| module.file.is_some()) {
        let is_new = known.insert(name.clone());
        ensure!(is_new, Invalid(format!("the image has a module {name} already, and nothing is replaced")));
    }

    let mut list = String::new();
    for Module { name, file } in modules {
        let needed = file.as_ref().and_then(|file| field(file, "depends")).unwrap_or_default().replace('-', "_");
        if let Some(unknown) = needed.split_terminator(',').chain([&*name]).find(|name| !known.contains(*name)) {
            let advice = "give its .ko file with --module";
            bail!(Invalid(format!("the kernel {kernel} has no module {}; {advice}", quoted(unknown))));
        }
        sbom.extra("device-driver", &name, file.as_ref().map(Digest::of));
        if let Some(file) = file {
            let built_for = field(&file, "vermagic").and_then(|magic| magic.split(' ').next()).unwrap_or_default();
            if built_for != kernel {
                bail!(Invalid(format!("the module {name} was built for {}; build it for {kernel}", quoted(built_for))));
            }
            overlay.put(&format!("usr/lib/modules/{kernel}/extra/{name}.ko"), file, files::PUBLIC);
        }
        list += &format!("{name}\n");
    }
    overlay.put(LIST, list, files::PUBLIC);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add_one(word: &str, information: &str) -> Result<Overlay> {
        let root = tempfile::tempdir()?;
        files::write(&root.path().join("usr/lib/modules/6.1/modules.order"), "kernel/net/ip-vs.ko\n", 0o644)?;
        files::write(&root.path().join("usr/lib/modules/6.1/modules.builtin"), "kernel/tpm.ko\n", 0o644)?;
        std::fs::write(root.path().join("any.ko"), elf::tests::file(&[(".modinfo", information)]))?;
        let word = word.replace("DIR", root.path().to_str().unwrap());
        let module = Module::read(&word, &mut Reader { bytes_left: 1 << 20 })?;
        let mut overlay = Overlay::on(root.path().into());
        add(vec![module], root.path(), &mut overlay, &mut Sbom::default())?;
        Ok(overlay)
    }

    #[test]
    fn only_a_module_that_can_load_is_taken() {
        assert!(add_one("ip_vs", "").unwrap().has(LIST));
        let own = add_one("DIR/any.ko", "depends=ip-vs,tpm\0name=ours\0vermagic=6.1 SMP").unwrap();
        assert!(own.has("usr/lib/modules/6.1/extra/ours.ko"));
        for (word, information, cause) in [
            ("zfs", "", "has no module \"zfs\""),
            ("a b", "", "not the name"),
            ("Cargo.toml", "", "not an uncompressed"),
            ("DIR/any.ko", "name=../../bin/crun\0vermagic=6.1", "not the name"),
            ("DIR/any.ko", "name=ip_vs\0vermagic=6.1", "nothing is replaced"),
            ("DIR/any.ko", "name=ours\0vermagic=6.12", "build it for 6.1"),
            ("DIR/any.ko", "depends=spl\0name=ours\0vermagic=6.1", "has no module \"spl\""),
        ] {
            let error = add_one(word, information).err().unwrap().downcast::<Invalid>().unwrap().0;
            assert!(error.contains(cause), "{error}");
        }
    }
}
