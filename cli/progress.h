/* One progress line on stderr: redrawn on a terminal, and repeated now and then in a log. */
#ifndef KVSKIM_PROGRESS_H
#define KVSKIM_PROGRESS_H

/* seconds_left is negative while unknown. */
void progress_show(const char *what, long done, long total, const char *unit, double seconds_left);
/* Clears the line, if one is showing. */
void progress_end(void);

#endif
