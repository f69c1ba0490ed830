/* Makes one system call, with numbers for its arguments, and prints how it ended. BusyBox has no such applet. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int count, char **words) {
    long numbers[6] = {0};
    for (int i = 1; i < count && i <= 6; i++)
        numbers[i - 1] = strtol(words[i], NULL, 0);
    long result = syscall(numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], numbers[5]);
    puts(result < 0 ? strerror(errno) : "done");
    return 0;
}
