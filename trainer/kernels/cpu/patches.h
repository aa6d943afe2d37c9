/* A matrix that is read out of images with their channels last. geometry.py describes its fields.
   It has a row for each position of a sliding window, and a column for each of the window's taps and channels. */
#pragma once
#include "vectors.h"

/* Tap `t` of position `p` is at pixel `start + p * step + t * gap`, and reads zeros outside of `size`. */
typedef struct { int64_t positions, step, start, taps, gap, size, pitch; } Axis;
typedef struct {
    Element *data;
    int64_t by_group, images, by_image, channels;
    Axis down, across;
} Patches;

INLINE int64_t rows_of(const Patches *p) { return p->images * p->down.positions * p->across.positions; }
INLINE int64_t columns_of(const Patches *p) { return p->down.taps * p->across.taps * p->channels; }
INLINE int inside(const Axis *axis, int64_t pixel) { return (uint64_t)pixel < (uint64_t)axis->size; }
