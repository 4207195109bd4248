//! Block tables, and the checks that a call can make on them.

use super::Layout;
use crate::Result;
use crate::error::ensure;
use std::ops::Range;
use std::sync::Arc;

/// Block ids by position, from token 0. Entries that a transfer does not touch may hold anything.
pub(crate) type Table = Arc<[i64]>;

/// A table for each group of a layout, or `None` where a request skips the group.
pub(crate) type Tables = Vec<Option<Table>>;

impl Layout {
    /// The entries of a group's table that hold its part of `tokens`.
    pub(crate) fn entries(&self, group: usize, tokens: &Range<u64>) -> Range<u64> {
        self.groups[group].paged().map_or(0..1, |paged| paged.entries(&paged.windowed(tokens)))
    }

    /// How many entries of `tables` are not the null block.
    pub(crate) fn listed_blocks(&self, tables: &Tables) -> u64 {
        let real = |(group, table): (&super::Group, &Option<Table>)| {
            let (null, table) = (group.null_block(), table.as_deref().unwrap_or_default());
            table.iter().filter(|&&block| Some(block) != null).count() as u64
        };
        self.groups.iter().zip(tables).map(real).sum()
    }

    /// Checks that `table` has a real block for each of `tokens`.
    pub(crate) fn check_table(&self, group: usize, table: &[i64], tokens: &Range<u64>) -> Result<()> {
        let (name, length) = (&self.groups[group].name, table.len());
        let entries = self.entries(group, tokens);
        ensure!(
            length == 1 || self.groups[group].paged().is_some(),
            Argument,
            "the table of state group {name:?} has {length} blocks; give only the one that holds the state"
        );
        ensure!(
            entries.end <= length as u64,
            Argument,
            "the table of group {name:?} has {length} blocks, but tokens {tokens:?} need {}; tables start at token 0",
            entries.end
        );
        let null = self.groups[group].null_block();
        for entry in entries {
            let block = table[entry as usize];
            ensure!(
                Some(block) != null,
                Argument,
                "entry {entry} of group {name:?} is the null block {block}, but tokens {tokens:?} touch it; \
                 narrow the range or give a real block"
            );
            self.check_block(group, entry, block)?;
        }
        Ok(())
    }

    /// The blocks that a receive writes at `entries`, each checked against the pool. Null blocks are passed over.
    pub(crate) fn written<'a>(
        &self,
        group: usize,
        table: &'a [i64],
        entries: Range<u64>,
    ) -> Result<impl Iterator<Item = u64> + Clone + use<'a>> {
        let null = self.groups[group].null_block();
        let written =
            entries.map(|entry| (entry, table[entry as usize])).filter(move |&(_, block)| Some(block) != null);
        written.clone().try_for_each(|(entry, block)| self.check_block(group, entry, block))?;
        Ok(written.map(|(_, block)| block as u64))
    }

    #[inline]
    fn check_block(&self, group: usize, entry: u64, block: i64) -> Result<()> {
        let capacity = self.capacities[group];
        ensure!(
            u64::try_from(block).is_ok_and(|block| block < capacity),
            Argument,
            "entry {entry} of group {:?} is block {block}, but its pool has {capacity} blocks; use ids 0 to {}",
            self.groups[group].name,
            capacity - 1
        );
        Ok(())
    }
}
