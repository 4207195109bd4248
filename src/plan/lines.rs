//! Walks a grid's runs in order, as many at a time as a tight loop can take.

use super::view::{Grid, Loop, Origin};
use std::ops::Range;

/// Where a series of runs start: evenly spaced, or at listed offsets.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Starts<'a> {
    pub base: u64,
    stride: i64,
    listed: &'a [i64],
}

impl Starts<'_> {
    pub fn spaced(base: u64, stride: i64) -> Self {
        Self { base, stride, listed: &[] }
    }

    #[inline(always)]
    pub fn at(&self, index: u64) -> u64 {
        self.base.wrapping_add_signed(self.listed.get(index as usize).copied().unwrap_or(index as i64 * self.stride))
    }

    #[inline(always)]
    pub fn skip(&mut self, runs: u64) {
        self.base = self.base.wrapping_add_signed(runs as i64 * self.stride);
        self.listed = self.listed.get(runs as usize..).unwrap_or(&[]);
    }
}

/// `count` runs of `run` bytes in one tensor.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Line<'a> {
    pub tensor: usize,
    pub starts: Starts<'a>,
    pub run: u64,
    pub count: u64,
}

impl Line<'_> {
    pub fn runs(self) -> impl Iterator<Item = Range<u64>> {
        (0..self.count).map(move |index| self.starts.at(index)).map(move |start| start..start + self.run)
    }
}

/// An odometer over part of a grid. A line is one pass of its innermost loop, or of its spans if it has no loop.
pub(super) struct Lines<'a> {
    /// A whole line, from offset 0.
    pattern: Line<'a>,
    origins: &'a [Origin],
    spans: &'a [i64],
    outer: &'a [Loop],
    origin: usize,
    span: usize,
    indices: Vec<u64>,
    /// The bytes of the current line that are behind us.
    passed: u64,
    left: u64,
}

impl<'a> Lines<'a> {
    pub fn new(grid: &'a Grid, part: Range<u64>) -> Self {
        let (starts, count, spans, outer) = match grid.loops.split_last() {
            Some((inner, outer)) => (Starts::spaced(0, inner.stride), inner.count, &grid.spans[..], outer),
            None => (Starts { listed: &grid.spans, ..Starts::default() }, grid.spans.len() as u64, &[0][..], &[][..]),
        };
        let (mut line, passed) = num_integer::div_rem(part.start, count * grid.run);
        let mut indices = vec![0; outer.len()];
        for (index, step) in indices.iter_mut().zip(outer).rev() {
            (line, *index) = num_integer::div_rem(line, step.count);
        }
        let (origin, span) = num_integer::div_rem(line as usize, spans.len());
        let (pattern, left) = (Line { tensor: 0, starts, run: grid.run, count }, part.end - part.start);
        Self { pattern, origins: &grid.origins, spans, outer, origin, span, indices, passed, left }
    }

    #[inline]
    fn advance(&mut self) {
        self.passed = 0;
        for (index, step) in self.indices.iter_mut().zip(self.outer).rev() {
            *index += 1;
            if *index < step.count {
                return;
            }
            *index = 0;
        }
        self.span += 1;
        if self.span == self.spans.len() {
            (self.origin, self.span) = (self.origin + 1, 0);
        }
    }
}

impl<'a> Iterator for Lines<'a> {
    type Item = Line<'a>;

    #[inline]
    fn next(&mut self) -> Option<Line<'a>> {
        if self.left == 0 {
            return None;
        }
        let (Origin { tensor, offset }, Line { run, count, .. }) = (self.origins[self.origin], self.pattern);
        let steps: i64 = self.indices.iter().zip(self.outer).map(|(&index, step)| index as i64 * step.stride).sum();
        let mut line = Line { tensor, ..self.pattern };
        line.starts.base = (offset + self.spans[self.span] + steps) as u64;
        if self.passed > 0 || self.left < count * run {
            let (runs, bytes) = num_integer::div_rem(self.passed, run);
            line.starts.skip(runs);
            line.starts.base = line.starts.base.wrapping_add(bytes);
            line.run = (run - bytes).min(self.left);
            line.count = if line.run < run { 1 } else { (count - runs).min(self.left / run) };
        }
        self.left -= line.count * line.run;
        self.passed += line.count * line.run;
        if self.passed == count * run {
            self.advance();
        }
        Some(line)
    }
}
