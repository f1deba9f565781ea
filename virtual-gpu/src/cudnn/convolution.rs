//! The workspace of a convolution, by rules that were fitted to real ones.
//!
//! docs/rehearsing.md says which, and what they did not cover.

const MIB: i64 = 1 << 20;
/// Tensor cores take channels in groups of this many bytes.
const CHANNEL_GROUP_BYTES: i64 = 16;
/// From this compute capability on, float32 runs on tensor cores, where Winograd was not seen.
const FIRST_WITH_TF32: i32 = 8;
/// From this one on, float32 was measured to be transposed as half precision is. For 8 that is
/// unknown, and the report's range allows for it.
const FIRST_TO_TRANSPOSE_TF32: i32 = 9;
/// Winograd's algorithm was seen from this many channels, and with workspaces up to this size. What
/// cuDNN picks for larger convolutions is unknown, and the report's range allows for that.
const WINOGRAD_FROM_CHANNELS: i64 = 64;
const LARGEST_WINOGRAD: i64 = 128 * MIB;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pass {
    #[default]
    Forward,
    InputGradient,
    FilterGradient,
}

#[derive(Clone, Copy, Default)]
pub struct Tensor {
    /// The batch, or a filter's output channels.
    pub count: i64,
    pub channels: i64,
    /// The height, width and depth, as far as it has them, and then ones.
    pub sides: [i64; 3],
    pub is_half: bool,
    pub is_channels_first: bool,
}

impl Tensor {
    fn area(self) -> i64 {
        self.sides.iter().product()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Convolution {
    pub pass: Pass,
    pub input: Tensor,
    pub filter: Tensor,
    pub output: Tensor,
    pub is_strided: bool,
}

impl Convolution {
    pub fn transposes_tf32(self, capability: i32) -> bool {
        !self.input.is_half && capability >= FIRST_TO_TRANSPOSE_TF32
    }

    /// In bytes.
    pub fn workspace(self, capability: i32, is_tf32: bool) -> i64 {
        let Convolution { pass, input, filter, output, is_strided } = self;
        let is_pointwise = filter.area() == 1 && !is_strided;
        let is_depthwise = filter.channels == 1 && input.channels > 1;
        if is_depthwise || !(input.is_channels_first || output.is_channels_first) {
            0
        } else if input.is_half || is_tf32 {
            if is_pointwise { 0 } else { self.transposed_bytes() }
        } else if let Some(bytes) = self.winograd_bytes().filter(|_| capability < FIRST_WITH_TF32) {
            bytes
        } else if pass == Pass::FilterGradient {
            4 * filter.count * filter.channels * filter.area()
        } else {
            0
        }
    }

    /// Tensor cores want the channels last, so all three tensors are transposed into the workspace.
    fn transposed_bytes(self) -> i64 {
        let element = if self.input.is_half { 2 } else { 4 };
        let bytes = |tensor: Tensor| {
            let groups =
                (tensor.channels * element + CHANNEL_GROUP_BYTES - 1) / CHANNEL_GROUP_BYTES;
            tensor.count * tensor.area() * groups * CHANNEL_GROUP_BYTES
        };
        bytes(self.input) + bytes(self.filter) + bytes(self.output)
    }

    /// Each filter, and each 4 × 4 tile of the input and the output, becomes 6 × 6 floats.
    fn winograd_bytes(self) -> Option<i64> {
        let Convolution { input, filter, output, is_strided, .. } = self;
        let tiles = input.count * output.sides.iter().map(|side| (side + 3) / 4).product::<i64>();
        let filters = filter.count * filter.channels;
        let bytes = 6 * 6 * 4 * (filters + tiles * (input.channels + output.channels));
        let applies =
            filter.sides == [3, 3, 1] && !is_strided && filter.channels >= WINOGRAD_FROM_CHANNELS;
        (applies && bytes <= LARGEST_WINOGRAD).then_some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A square convolution. The arguments are the batch, the two channel counts and the three sides.
    fn square(is_half: bool, [n, c, k, side, kernel, out]: [i64; 6]) -> Convolution {
        let tensor = |count, channels, side| Tensor {
            count,
            channels,
            sides: [side, side, 1],
            is_half,
            is_channels_first: true,
        };
        let (input, filter, output) = (tensor(n, c, side), tensor(k, c, kernel), tensor(n, k, out));
        Convolution { pass: Pass::Forward, input, filter, output, is_strided: out < side }
    }

    #[test]
    fn half_precision_is_transposed_unless_pointwise() {
        // A ViT's patches took 7,561,728 bytes on an H100, which is this as the allocator rounds it.
        assert_eq!(square(true, [4, 3, 768, 224, 16, 14]).workspace(9, false), 7_561_216);
        assert_eq!(square(true, [64, 64, 64, 46, 1, 46]).workspace(8, false), 0);
    }

    #[test]
    fn float32_is_transposed_too_on_the_newest_cards() {
        // On an H200, each pass of this layer of SDXL's autoencoder took 8,194 to 8,210 MiB.
        let large = square(false, [4, 256, 256, 1024, 3, 1024]);
        assert_eq!([8, 9].map(|capability| large.transposes_tf32(capability)), [false, true]);
        assert_eq!([false, true].map(|is_tf32| large.workspace(9, is_tf32) / MIB), [0, 8194]);
    }

    #[test]
    fn float32_has_winograd_on_older_cards_and_else_only_a_filter_for_its_gradient() {
        // Both figures were measured in a ResNet on a V100.
        let three = square(false, [32, 256, 256, 14, 3, 14]);
        assert_eq!([7, 8].map(|capability| three.workspace(capability, false)), [47_185_920, 0]);
        let one = square(false, [32, 512, 2048, 7, 1, 7]);
        assert_eq!(Convolution { pass: Pass::FilterGradient, ..one }.workspace(7, false), 4 << 20);
    }
}
