//! A cursor over a peer's bytes that cannot run past their end.

use super::{Bytes, Refusal, refuse};

pub struct Reader<'a> {
    rest: &'a [u8],
    /// Names the structure in errors.
    what: &'static str,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8], what: &'static str) -> Self {
        Self { rest: bytes, what }
    }

    /// For a structure whose specification gives each field's offset.
    pub fn at(&self, offset: usize) -> Self {
        Self::new(self.rest.get(offset..).unwrap_or_default(), self.what)
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Refusal> {
        let Some((taken, rest)) = self.rest.split_at_checked(length) else {
            refuse!(MalformedEvidence, "{} is cut short", self.what)
        };
        self.rest = rest;
        Ok(taken)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Refusal> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    pub fn bytes<const N: usize>(&mut self) -> Result<Bytes<N>, Refusal> {
        self.array().map(Bytes)
    }

    pub fn u8(&mut self) -> Result<u8, Refusal> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn be16(&mut self) -> Result<u16, Refusal> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn be32(&mut self) -> Result<u32, Refusal> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn le16(&mut self) -> Result<u16, Refusal> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn le32(&mut self) -> Result<u32, Refusal> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn le64(&mut self) -> Result<u64, Refusal> {
        self.array().map(u64::from_le_bytes)
    }

    /// Bytes after their little-endian 32-bit length.
    pub fn le32_sized(&mut self) -> Result<&'a [u8], Refusal> {
        let length = self.le32()?;
        self.take(length as usize)
    }

    /// A TPM2B: bytes after their big-endian 16-bit length.
    pub fn sized(&mut self) -> Result<&'a [u8], Refusal> {
        let length = self.be16()?;
        self.take(length.into())
    }

    pub fn finish(self) -> Result<(), Refusal> {
        if !self.rest.is_empty() {
            refuse!(MalformedEvidence, "{} has {} bytes after its end", self.what, self.rest.len());
        }
        Ok(())
    }
}
