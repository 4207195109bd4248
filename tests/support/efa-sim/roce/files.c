/* UCX looks for an adapter's attributes in /sys and for its node in /dev, whatever libibverbs says. */
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "roce.h"

#define ADAPTERS "/sys/class/infiniband/"

static const char *redirect(const char *path, char buffer[PATH_MAX])
{
	if (!path)
		return path;
	if (!strcmp(path, "/dev/infiniband/" ROCE_NODE))
		return "/dev/null";
	if (strncmp(path, ADAPTERS, strlen(ADAPTERS)) || !roce_sysfs())
		return path;
	snprintf(buffer, PATH_MAX, "%s%s", roce_sysfs(), path + strlen("/sys"));
	return buffer;
}

/* Under other names in C, since the C library's headers may define these inline. */
EXPORT int redirected_open(const char *path, int flags, ...) __asm__("open");
EXPORT int redirected_access(const char *path, int mode) __asm__("access");
EXPORT int redirected_stat(const char *path, struct stat *status) __asm__("stat");
EXPORT int redirected_xstat(int version, const char *path, struct stat *status) __asm__("__xstat");

int redirected_open(const char *path, int flags, ...)
{
	char buffer[PATH_MAX];
	mode_t mode = 0;
	va_list args;

	va_start(args, flags);
	if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE)
		mode = va_arg(args, mode_t);
	va_end(args);
	return openat(AT_FDCWD, redirect(path, buffer), flags, mode);
}

int redirected_access(const char *path, int mode)
{
	char buffer[PATH_MAX];

	return faccessat(AT_FDCWD, redirect(path, buffer), mode, 0);
}

int redirected_stat(const char *path, struct stat *status)
{
	char buffer[PATH_MAX];

	return fstatat(AT_FDCWD, redirect(path, buffer), status, 0);
}

/* What stat compiles to against a glibc before 2.33, as conda-forge's packages are built. */
int redirected_xstat(int version, const char *path, struct stat *status)
{
	return redirected_stat(path, status);
}
