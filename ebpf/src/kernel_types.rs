//! Finds the places of fields in the kernel's structures, from its BTF.
//!
//! aya can do this, but searches all types again for each structure, which adds a tenth to the time
//! that a sandbox takes to start without a daemon.

use std::collections::HashMap;

/// The structures and unions of a kernel.
pub(crate) struct KernelTypes<'a> {
    strings: &'a [u8],
    /// By the type's id.
    members: HashMap<u32, &'a [u8]>,
    /// The name and the id of each structure.
    structures: Vec<(&'a [u8], u32)>,
}

impl<'a> KernelTypes<'a> {
    /// Returns `None` if `btf` is cut short, or has a kind of type whose size we do not know.
    pub(crate) fn parse(btf: &'a [u8]) -> Option<Self> {
        let body = btf.get(word(btf, 1)? as usize..)?;
        let section = |n| body.get(word(btf, n)? as usize..)?.get(..word(btf, n + 1)? as usize);
        let (mut types, strings) = (section(2)?, section(4)?);
        let (mut members, mut structures) = (HashMap::new(), Vec::new());
        let mut id = 0;
        while !types.is_empty() {
            id += 1;
            let (name, info) = (word(types, 0)?, word(types, 1)?);
            let (kind, count) = (info >> 24 & 0x7f, (info & 0xff_ffff) as usize);
            // `linux/btf.h` numbers the kinds, and says what follows the three words of each.
            let size = match kind {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 4,
                3 => 12,
                6 | 13 => 8 * count,
                STRUCT | UNION | 15 | 19 => 12 * count,
                _ => return None,
            };
            let (rest, later) = types.get(12..)?.split_at_checked(size)?;
            if matches!(kind, STRUCT | UNION) {
                members.insert(id, rest);
            }
            if kind == STRUCT {
                structures.push((strings.get(name as usize..)?, id));
            }
            types = later;
        }
        Some(Self { strings, members, structures })
    }

    /// How many bytes into `structure` its `field` is.
    pub(crate) fn offset(&self, structure: &str, field: &str) -> Option<u32> {
        let mut named = self.structures.iter().filter(|(name, _)| is_name(name, structure));
        named.find_map(|&(_, id)| self.find(id, field))
    }

    fn find(&self, id: u32, field: &str) -> Option<u32> {
        self.members.get(&id)?.chunks_exact(12).find_map(|member| {
            let (name, offset) = (word(member, 0)?, (word(member, 2)? & 0xff_ffff) / 8);
            match name {
                // The fields of a member without a name count as our own.
                0 => Some(offset + self.find(word(member, 1)?, field)?),
                _ => is_name(self.strings.get(name as usize..)?, field).then_some(offset),
            }
        })
    }
}

/// Whether the string at the start of `strings` is `name`.
fn is_name(strings: &[u8], name: &str) -> bool {
    strings.get(name.len()) == Some(&0) && strings.starts_with(name.as_bytes())
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.get(4 * index..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

const STRUCT: u32 = 4;
const UNION: u32 = 5;

#[cfg(test)]
mod tests {
    use super::KernelTypes;

    #[test]
    fn a_field_is_found_also_inside_a_member_without_a_name() {
        let btf = std::fs::read("/sys/kernel/btf/vmlinux").unwrap();
        let types = KernelTypes::parse(&btf).unwrap();
        // The kernel's interface fixes these.
        assert_eq!(types.offset("tcphdr", "window"), Some(14));
        assert_eq!(types.offset("iphdr", "daddr"), Some(16));
        assert_eq!(types.offset("iphdr", "dadd"), None);
        assert!(KernelTypes::parse(&btf[..btf.len() / 2]).is_none());
    }
}
