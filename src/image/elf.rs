//! What x86-64 programs and kernel modules say of themselves. Nothing is run.

use object::LittleEndian as LE;
use object::elf::{DT_NEEDED, EM_X86_64, FileHeader64, PT_INTERP};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, SectionTable};

fn header(file: &[u8]) -> Option<&FileHeader64<LE>> {
    FileHeader64::<LE>::parse(file).ok().filter(|header| header.e_machine(LE) == EM_X86_64)
}

fn sections(file: &[u8]) -> Option<SectionTable<'_, FileHeader64<LE>>> {
    header(file)?.sections(LE, file).ok()
}

/// The agent runs in the initramfs, which has no libraries. An error completes the sentence "the agent ...".
pub fn static_program(file: &[u8]) -> Result<(), &'static str> {
    match header(file).and_then(|header| header.program_headers(LE, file).ok()) {
        None | Some([]) => Err("is not an x86-64 Linux program"),
        Some(segments) if segments.iter().any(|it| it.p_type(LE) == PT_INTERP) => Err("is not statically linked"),
        Some(_) => Ok(()),
    }
}

pub fn section<'a>(file: &'a [u8], name: &str) -> Option<&'a [u8]> {
    sections(file)?.section_by_name(LE, name.as_bytes())?.1.data(LE, file).ok()
}

/// The shared libraries that a program needs, or `None` if it is no program.
pub fn libraries(file: &[u8]) -> Option<Vec<String>> {
    let sections = sections(file)?;
    // By name, since patchelf leaves a Go program's first section looking like this one.
    let Some((_, dynamic)) = sections.section_by_name(LE, b".dynamic") else { return Some(Vec::new()) };
    let (entries, strings) = dynamic.dynamic(LE, file).ok()??;
    let strings = sections.strings(LE, file, strings).ok()?;
    let needed = entries.iter().filter(|entry| entry.d_tag(LE) == DT_NEEDED);
    needed.map(|entry| Some(String::from_utf8_lossy(entry.string(LE, strings).ok()?).into())).collect()
}

/// The import path of a Go program's main package.
pub(super) fn go_package(file: &[u8]) -> Option<String> {
    let information = String::from_utf8_lossy(section(file, ".go.buildinfo")?);
    Some(information.split_once("path\t")?.1.lines().next()?.into())
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// An ELF file with these sections and nothing else.
    pub fn file(sections: &[(&str, &str)]) -> Vec<u8> {
        let names: String = sections.iter().map(|(name, _)| format!("\0{name}")).chain(["\0".into()]).collect();
        let mut file = b"\x7fELF\x02\x01\x01".to_vec();
        file.resize(64, 0);
        let mut table = vec![0; 64];
        for (name, content) in [("", names.as_str())].iter().chain(sections) {
            let (name, kind) = (names.find(name).unwrap() as u64, if name.is_empty() { 3 } else { 1 });
            let fields = [name | kind << 32, 0, 0, file.len() as u64, content.len() as u64, 0, 0, 0];
            table.extend(fields.map(u64::to_le_bytes).concat());
            file.extend(content.bytes());
        }
        file.resize(file.len().next_multiple_of(8), 0);
        let start = file.len() as u64;
        file[40..48].copy_from_slice(&start.to_le_bytes());
        (file[18], file[58], file[60], file[62]) = (EM_X86_64 as u8, 64, (table.len() / 64) as u8, 1);
        [file, table].concat()
    }

    #[test]
    fn a_programs_libraries_are_listed_and_a_cut_one_has_none() {
        let shell = std::fs::read("/bin/sh").unwrap();
        assert!(libraries(&shell).unwrap().contains(&"libc.so.6".into()));
        assert!((0..shell.len()).step_by(997).all(|length| libraries(&shell[..length]).is_none()));
    }

    #[test]
    fn only_a_whole_static_program_is_an_agent() {
        let dynamic = std::fs::read("/bin/sh").unwrap();
        assert_eq!(static_program(&dynamic), Err("is not statically linked"));
        for length in 0..200 {
            assert_eq!(static_program(&dynamic[..length]), Err("is not an x86-64 Linux program"));
        }
    }
}
