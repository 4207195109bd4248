//! Walks two sequences of lines side by side.

use crate::plan::Line;

/// `count` runs of `run` bytes. Pairs hold the source's value, then the destination's.
#[derive(Clone, Copy, Debug)]
pub(super) struct Move {
    pub addresses: [u64; 2],
    pub strides: [i64; 2],
    pub run: u64,
    pub count: u64,
}

/// What is left of a line.
#[derive(Default)]
struct Rest {
    address: u64,
    run: u64,
    count: u64,
    stride: i64,
    /// The bytes of the first run that are already taken.
    taken: u64,
}

impl Rest {
    #[inline(always)]
    fn refill(&mut self, lines: &mut impl Iterator<Item = (u64, Line)>) -> Option<()> {
        if self.count == 0 {
            let (address, Line { run, count, stride, .. }) = lines.next()?;
            *self = Self { address, run, count, stride, taken: 0 };
        }
        Some(())
    }

    /// How many runs of `run` bytes it can give, and how far apart. A long run is cut into adjacent ones.
    #[inline(always)]
    fn offer(&self, run: u64) -> (u64, i64) {
        if run == self.run { (self.count, self.stride) } else { ((self.run - self.taken) / run, run as i64) }
    }

    #[inline(always)]
    fn take(&mut self, run: u64, count: u64) {
        let whole = if run == self.run {
            count
        } else {
            self.taken += run * count;
            u64::from(self.taken == self.run)
        };
        if whole > 0 {
            self.address = self.address.wrapping_add_signed(whole as i64 * self.stride);
            (self.count, self.taken) = (self.count - whole, 0);
        }
    }
}

#[inline(always)]
pub(super) fn zip(
    mut from: impl Iterator<Item = (u64, Line)>,
    mut to: impl Iterator<Item = (u64, Line)>,
) -> impl Iterator<Item = Move> {
    let (mut source, mut target) = (Rest::default(), Rest::default());
    std::iter::from_fn(move || {
        source.refill(&mut from)?;
        target.refill(&mut to)?;
        let run = (source.run - source.taken).min(target.run - target.taken);
        let ((available, from_stride), (room, to_stride)) = (source.offer(run), target.offer(run));
        let addresses = [source.address + source.taken, target.address + target.taken];
        let count = available.min(room);
        source.take(run, count);
        target.take(run, count);
        Some(Move { addresses, strides: [from_stride, to_stride], run, count })
    })
}
