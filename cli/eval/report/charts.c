/* The page's SVG. It holds numbers and our own labels only, so nothing here needs escaping. */
#include <math.h>
#include <string.h>

#include "page.h"

enum { WIDTH = 500, HEIGHT = 300, LEFT = 62, RIGHT = 20, TOP = 14, BOTTOM = 44 };

typedef struct axis {
    double low, high, step;
} axis;

typedef struct plot {
    FILE *out;
    axis x, y;
} plot;

/* Round ends, and about five steps of 1, 2 or 5 times a power of ten. */
static axis axis_over(double low, double high) {
    const double rough = (high > low ? high - low : 1) / 5, power = pow(10, floor(log10(rough)));
    const double step = power * (rough > 5 * power   ? 10
                                 : rough > 2 * power ? 5
                                 : rough > power     ? 2
                                                     : 1);
    return (axis){floor(low / step) * step, fmax(ceil(high / step), floor(low / step) + 1) * step,
                  step};
}

static double x_of(const plot *self, double value) {
    return LEFT + (value - self->x.low) / (self->x.high - self->x.low) * (WIDTH - LEFT - RIGHT);
}

static double y_of(const plot *self, double value) {
    return TOP + (self->y.high - value) / (self->y.high - self->y.low) * (HEIGHT - TOP - BOTTOM);
}

static int steps_of(axis scale) { return (int)lround((scale.high - scale.low) / scale.step); }

static void draw_level(const plot *self, double value, const char *stroke) {
    fprintf(self->out, "<path d='M%d %.1fH%d' %s/>", LEFT, y_of(self, value), WIDTH - RIGHT,
            stroke);
}

static void draw_axes(const plot *self, const char *x_label, const char *y_label) {
    FILE *out = self->out;
    fprintf(out, "<svg role=img aria-label='%s against %s' width=%d height=%d viewBox='0 0 %d %d'>",
            y_label, x_label, WIDTH, HEIGHT, WIDTH, HEIGHT);
    for (int i = 0; i <= steps_of(self->y); i++) {
        const double value = self->y.low + i * self->y.step;
        draw_level(self, value, "stroke='#e4e4e4'");
        fprintf(out, "<text x=%d y=%.1f text-anchor=end>%g</text>", LEFT - 6, y_of(self, value) + 4,
                value);
    }
    for (int i = 0; i <= steps_of(self->x); i++) {
        const double value = self->x.low + i * self->x.step;
        fprintf(out, "<text x=%.1f y=%d text-anchor=middle>%g</text>", x_of(self, value),
                HEIGHT - BOTTOM + 18, value);
    }
    fprintf(out,
            "<text x=%d y=%d text-anchor=middle>%s</text>"
            "<text transform='translate(12 %d) rotate(-90)' text-anchor=middle>%s</text>\n",
            (WIDTH + LEFT - RIGHT) / 2, HEIGHT - 8, x_label, (HEIGHT + TOP - BOTTOM) / 2, y_label);
}

static void draw_point(const plot *self, int series, double x, double y) {
    fprintf(self->out,
            "<circle class=c%d fill=currentColor cx=%.1f cy=%.1f r=4><title>%.4g, "
            "%.4g</title></circle>\n",
            series, x_of(self, x), y_of(self, y), x, y);
}

/* Stock, dense, each policy, then NULL. */
static const cJSON *series_at(const cJSON *summary, int series) {
    if (series < 2) return member(summary, series ? "dense" : "stock");
    return cJSON_GetArrayItem(member(summary, "policies"), series - 2);
}

void chart_quality(FILE *out, const cJSON *summary, const char *measure, const char *label,
                   double gate) {
    if (!number_of(member(member(summary, "stock"), measure), "count")) return;
    const double scale = strchr(label, '%') ? 100 : 1;
    double low = gate, high = gate;
    const cJSON *runner;
    for (int i = 0; (runner = series_at(summary, i)); i++) {
        low = fmin(low, number_of(member(runner, measure), "low"));
        high = fmax(high, number_of(member(runner, measure), "high"));
    }
    const plot chart = {out, axis_over(0, 100), axis_over(low * scale, high * scale)};
    draw_axes(&chart, "bytes read (% of dense); the dashed line is the gate", label);
    draw_level(&chart, gate * scale, "stroke='#b2182b' stroke-dasharray='5 4'");
    for (int i = 0; (runner = series_at(summary, i)); i++) {
        const cJSON *interval = member(runner, measure);
        if (!number_of(interval, "count")) continue;
        const double x = i ? 100 * number_of(runner, "share_read") : 100;
        fprintf(out, "<path class=c%d stroke=currentColor d='M%.1f %.1fV%.1f'/>", i,
                x_of(&chart, x), y_of(&chart, scale * number_of(interval, "low")),
                y_of(&chart, scale * number_of(interval, "high")));
        draw_point(&chart, i, x, scale * number_of(interval, "mean"));
    }
    fputs("</svg>\n", out);
}

void chart_times(FILE *out, const cJSON *summary) {
    double tokens = 0, ms = 0;
    const cJSON *runner, *point;
    for (int i = 0; (runner = series_at(summary, i)); i++) {
        cJSON_ArrayForEach (point, member(runner, "times")) {
            tokens = fmax(tokens, number_of(point, "tokens"));
            ms = fmax(ms, number_of(point, "ms_per_token"));
        }
    }
    const plot chart = {out, axis_over(0, tokens), axis_over(0, ms)};
    draw_axes(&chart, "context (tokens)", "ms per token");
    for (int i = 0; (runner = series_at(summary, i)); i++) {
        fprintf(out, "<polyline class=c%d stroke=currentColor fill=none points='", i);
        cJSON_ArrayForEach (point, member(runner, "times"))
            fprintf(out, "%.1f,%.1f ", x_of(&chart, number_of(point, "tokens")),
                    y_of(&chart, number_of(point, "ms_per_token")));
        fputs("'/>", out);
        cJSON_ArrayForEach (point, member(runner, "times"))
            draw_point(&chart, i, number_of(point, "tokens"), number_of(point, "ms_per_token"));
    }
    fputs("</svg>\n", out);
}

void chart_heads(FILE *out, const cJSON *policy) {
    enum { CELL = 16, MARGIN = 46, FOOT = 34, LAYERS_PER_LABEL = 4 };
    const cJSON *layers = member(policy, "share_by_head"), *layer, *share;
    int heads = 1, column = 0;
    cJSON_ArrayForEach (layer, layers) heads = (int)fmax(heads, cJSON_GetArraySize(layer));
    const int width = MARGIN + CELL * (cJSON_GetArraySize(layers) + 1),
              height = CELL * heads + FOOT;
    fprintf(out,
            "<svg role=img aria-label='share read by layer and head' width=%d height=%d viewBox='0 "
            "0 %d %d'>"
            "<text y=12>head 0</text><text x=%d y=%d text-anchor=middle>layer</text>",
            width, height, width, height, (width + MARGIN) / 2, height - 4);
    cJSON_ArrayForEach (layer, layers) {
        const int x = MARGIN + CELL * column;
        int row = 0;
        cJSON_ArrayForEach (share, layer) {
            fprintf(out,
                    "<rect x=%d y=%d width=%d height=%d stroke='#ddd' fill='hsl(210,80%%,%.0f%%)'>"
                    "<title>layer %d, head %d: %.0f%%</title></rect>\n",
                    x, CELL * row, CELL, CELL, 100 - 78 * share->valuedouble, column, row,
                    100 * share->valuedouble);
            row++;
        }
        if (column % LAYERS_PER_LABEL == 0)
            fprintf(out, "<text x=%d y=%d text-anchor=middle>%d</text>", x + CELL / 2,
                    CELL * heads + 14, column);
        column++;
    }
    fputs("</svg>\n", out);
}
